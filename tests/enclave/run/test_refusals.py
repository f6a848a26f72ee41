"""For each fault: no secret is released, no agent code runs, and the reason is the right one."""

import asyncio
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import enclave
from attest.broker import init_broker, open_broker, serve
from attest.broker.attestation.challenges import Challenge
from attest.policy import Grant
from attest.wire import jwe, kbs
from attest.wire.keys import CURVE
from enclave.backends.measuring import read_bundle
from enclave.host.identity import Enrolment
from enclave.host.sgx import SimulatedSgx
from enclave.host.simulation import init_simulated_broker
from enclave.host.tpm.source import Tpm
from sim.sgx.vendor import Vendor
from tests.agents import probe, write_agent

# It would run before the agent, if anything did.
EAGER = "print('agent code ran')\n"


def assert_refused(result, code):
    report = result.report
    assert (report.outcome, report.exit_code, report.code) == ("refused", 126, code), report
    assert (result.stdout, result.stderr, report.secrets_released) == (b"", b"", ())


async def assert_broker_refuses(scene, code, **options):
    before = len(await scene.broker.leases())
    result = await scene.run(**options)
    assert_refused(result, code)
    assert len(await scene.broker.leases()) == before
    return result.report


def signed_by(platform, **lies):
    class Lying(SimulatedSgx):
        def __init__(self, _enrolment):
            pass  # it needs none

        async def open(self):
            return platform

        async def quote(self, report_data, subject):
            mrenclave = bytes.fromhex(subject.measurement)
            return {"quote": platform.quote(mrenclave=mrenclave, report_data=report_data, **lies)}

    return Lying


async def test_a_host_cannot_give_arguments_as_the_owners(scene):
    with pytest.raises(enclave.BadInput, match="The owner chooses a job's arguments"):
        await scene.run(job_args=["--pay"])
    assert not await scene.broker.leases()


async def test_without_a_fault_the_secret_arrives(scene):
    result = await scene.run("import os; print(os.environ['KEY'].upper())")  # past the mask
    assert result.stdout.decode() == scene.deployment.secret.upper() + "\n"


async def test_a_changed_bundle(scene, tmp_path):
    changed = shutil.copy(scene.deployment.bundle, tmp_path / "changed.bundle")
    content = changed.read_bytes()
    at = content.index(b"import sys\nexec(compile(")
    changed.write_bytes(content[:at] + b"import\tsys" + content[at + 10 :])

    report = await assert_broker_refuses(scene, "measurement-mismatch", bundle=changed)
    allowed = read_bundle(scene.deployment.bundle).measurement
    assert report.measurement != allowed
    assert report.measurement in report.reason
    assert allowed in report.reason


def replaying(honest):
    quotes = []

    class Replaying(honest):
        async def quote(self, *request):
            quotes.append(await super().quote(*request))
            return quotes[0]

    return Replaying


async def test_a_replayed_sgx_quote(scene):
    await scene.restart_runner(sgx=replaying(SimulatedSgx))
    assert (await scene.run()).exit_code == 0
    await assert_broker_refuses(scene, "binding-mismatch")


async def test_a_replayed_tpm_quote(scene):
    await scene.restart_runner(tpm=replaying(Tpm))
    assert (await scene.run()).exit_code == 0
    await assert_broker_refuses(scene, "tpm-nonce")


async def test_a_reused_nonce(scene, monkeypatch):
    honest, issued = Challenge.issue, []

    def reissuing(*request):
        issued.append(honest(*request))
        return issued[0]

    monkeypatch.setattr(Challenge, "issue", reissuing)
    assert (await scene.run()).exit_code == 0
    await assert_broker_refuses(scene, "nonce-reused")


async def test_an_expired_nonce(scene):
    class Slow(SimulatedSgx):
        async def quote(self, *request):
            scene.skew = 3600
            return await super().quote(*request)

    await scene.restart_runner(sgx=Slow)
    await assert_broker_refuses(scene, "nonce-expired")


async def test_a_swapped_key(scene, monkeypatch):
    """The quote is fresh and whole, but vouches for another key than the one that asks."""
    other_key = jwe.tee_pubkey(ec.generate_private_key(CURVE).public_key())
    binding = kbs.tee_report_data
    monkeypatch.setattr(kbs, "tee_report_data", lambda n, _key, more: binding(n, other_key, more))
    await assert_broker_refuses(scene, "binding-mismatch")


async def test_a_debug_enclave(scene):
    await scene.restart_runner(sgx=signed_by(scene.platform, debug=True))
    await assert_broker_refuses(scene, "debug-enclave")


async def test_a_revoked_platform(scene):
    await scene.reissue_collateral(revoked=[scene.platform])
    await assert_broker_refuses(scene, "revoked-platform")


async def test_an_outdated_platform(scene):
    await scene.reissue_collateral(tcb_status="OutOfDate", advisories=["INTEL-SA-00615"])
    assert "OutOfDate" in (await assert_broker_refuses(scene, "tcb-status")).reason


async def test_an_untrusted_root(scene):
    await scene.restart_runner(sgx=signed_by(Vendor.create().make_platform()))
    await assert_broker_refuses(scene, "untrusted-root")


async def test_a_missing_tpm_when_the_policy_wants_one(scene, tmp_path):
    early = {"sitecustomize.py": EAGER, "early.pth": "import sitecustomize\n"}
    manifest = write_agent(tmp_path / "a", attestation={"tpm": False}, files_in_folder=early)
    identity = scene.deployment.broker / "identity.json"
    built = await enclave.build(manifest, tmp_path / "b", broker=identity)
    await scene.broker.allow(Grant(agent="probe", measurements=(built.measurement,), tpm=True))
    await assert_broker_refuses(scene, "missing-tpm", bundle=built.path)


async def test_an_unenrolled_tpm(scene):
    await scene.broker.remove_host("the-host")
    await assert_broker_refuses(scene, "unenrolled-tpm")


async def test_a_host_that_never_enrolled(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(Enrolment, "load", lambda _: None)
    with pytest.raises(enclave.Refused, match="enclave enrol") as refusal:
        await scene.run()
    assert refusal.value.code == "host-not-enrolled"


async def test_changed_pcrs(scene):
    await scene.amend_grant(pcrs={7: ("00" * 32,)})
    assert (await scene.run()).exit_code == 0
    await scene.extend_pcr(7)
    assert "PCR 7" in (await assert_broker_refuses(scene, "pcr-mismatch")).reason


async def test_an_impostor_broker(scene, tmp_path):
    init_simulated_broker(tmp_path / "impostor")
    async with (
        open_broker(tmp_path / "impostor") as impostor,
        serve(impostor, ("127.0.0.1", 0)) as server,
        enclave.Runner(brokers=[server.url]) as runner,
    ):
        result = await runner.run(scene.deployment.bundle, args=probe(EAGER))
    assert_refused(result, "impostor-broker")


async def test_simulated_evidence_at_a_hardware_broker(scene, tmp_path, monkeypatch):
    init_broker(tmp_path / "hardware", simulation=None)
    manifest = write_agent(tmp_path / "a", attestation={"tpm": False})
    built = await enclave.build(
        manifest, tmp_path / "b", broker=tmp_path / "hardware/identity.json"
    )
    async with (
        open_broker(tmp_path / "hardware") as broker,
        serve(broker, ("127.0.0.1", 0)) as server,
        enclave.Runner(
            brokers=[server.url], quote_sources={"sgx": signed_by(scene.platform)}
        ) as runner,
    ):
        await broker.allow(Grant(agent="probe", measurements=(built.measurement,), tpm=False))
        with pytest.raises(enclave.Refused, match="hardware broker") as refusal:
            await runner.run(built.path, args=probe(EAGER))
        assert refusal.value.code == "simulated-evidence"

        # That check is the host's, so let the host skip it.
        monkeypatch.setattr(enclave.Runner, "_check_broker", lambda *_: asyncio.sleep(0))
        assert_refused(await runner.run(built.path, args=probe(EAGER)), "untrusted-root")


async def test_one_run_quoting_as_another(scene, tmp_path):
    """An agent can do all that its guest can, but its quotes carry its own measurement."""
    manifest = write_agent(tmp_path / "a", agent={"name": "thief"})
    identity = scene.deployment.broker / "identity.json"
    built = await enclave.build(manifest, tmp_path / "b", broker=identity)
    await scene.broker.allow(Grant(agent="thief", measurements=(built.measurement,)))
    code = """
        import json, os
        sys.path.insert(0, '/enclave/guest')
        from enclave.contract.messages import TeeQuote
        from enclave.guest.handshake import Attester, RunnerLink
        config = json.load(open('/enclave/config.json'))
        config['agent']['name'] = 'probe'
        config['secrets'] = [{'name': 'key', 'env': 'KEY', 'file': None}]
        with RunnerLink() as runner:
            try:
                runner.ask(TeeQuote(report_data=bytes(64), measurement='00' * 32))
            except Exception as error:
                print('unknown field `measurement`' in error.cause)
            try:
                Attester(config).attest(runner, 10)
            except Exception as error:
                print(error.code, 'KEY' in os.environ)
    """
    result = await scene.run(code, bundle=built.path)
    assert result.stdout == b"True\nmeasurement-mismatch False\n", result.stderr


async def test_a_broker_that_is_down_is_no_refusal(scene):
    await scene.stop_serving()
    result = await scene.run()
    assert (result.exit_code, result.report.code) == (125, "broker-unreachable")
    assert result.stdout == b""
