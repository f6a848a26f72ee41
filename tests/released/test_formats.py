"""Each format that commit cdc18d9 stored still opens, with its contents whole."""

import asyncio
import json
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from attest.base.files import sha256_of
from attest.base.net.connect_to import ConnectTo
from attest.broker import open_broker, serve
from attest.errors import Refused
from attest.identity import BrokerIdentity
from attest.policy import parse_policy
from attest.wire import jwe, kbs
from enclave.builder.packages.lock import read_lock
from enclave.host.identity import Enrolment
from enclave.host.tpm.quoting import TpmQuoter
from enclave.manifest import load_manifest
from sim.model_api import ModelApi
from sim.sgx.platform import Platform
from sim.tpm.software import SoftwareTpm
from tests.attest.broker.harness import Guest, Machine

DATA = Path(__file__).parent / "data"
FACTS = json.loads((DATA / "facts.json").read_text())
CLOSED_JOB, OPEN_JOB = FACTS["jobs"]["closed"], FACTS["jobs"]["open"]
MEASUREMENT = FACTS["measurements"]["whole"]
HOST = "api.example.com"
LOOPBACK = ("127.0.0.1", 0)
TRUSTING = "--broker owner/broker/identity.json --root owner/broker/simulated-root.pem"
SEEN = {
    "password": "second-password",
    "signing-key": "old-signing",
    "answer": "[stand-in, not a model] You said: Is it covered?",
}


def seen_in(folder):
    return json.loads((folder / "seen.json").read_text())


async def run_a_new_build(site):
    """Build the old project, run it on the old host with the old input, and open its output."""

    def build_and_run(url):
        site.json("build project -o new.bundle --broker owner/broker/identity.json")
        site.json("broker allow new.bundle --require-job --only --widen")
        terms = "--input /data=input.age --output /out -- new-job"
        job = site.json(f"broker job create released {terms}")["id"]
        mounts = "--mount /data=input.age --mount /out=out"
        done = site.command(f"run new.bundle --broker {url} --job {job} {mounts}", "host")
        assert done.returncode == 0, done.stderr
        site.json(f"unseal out --job {job} -o opened")

    async with ModelApi("sk-old-model", HOST) as model, open_broker(site.broker) as broker:
        (site.folder / "project" / "ca.pem").write_text(model.ca_pem)
        route = ConnectTo.parse(f"{HOST}:443:127.0.0.1:{model.port}")
        async with serve(broker, LOOPBACK, connect_to=[route]) as server:
            await asyncio.to_thread(build_and_run, server.url)
    return seen_in(site.folder / "opened")


@pytest.mark.slow
async def test_a_new_run_gets_the_old_secrets_and_extends_the_old_audit_log(site):
    assert await run_a_new_build(site) == {"args": ["from-manifest", "new-job"], **SEEN}
    site.json("broker audit --head audit-head.jwt --ocsf now.jsonl")
    old, now = (
        [json.loads(line) for line in (site.folder / name).read_text().splitlines()]
        for name in ("audit.jsonl", "now.jsonl")
    )
    assert now[: len(old)] == old
    for part in (old, now[len(old) :]):
        assert {"relay-end", "close"} <= {event["api"]["operation"] for event in part}


@pytest.mark.slow
async def test_the_backup_restores_to_a_broker_that_releases_the_old_secrets(site):
    shutil.rmtree(site.broker)
    site.broker.mkdir(mode=0o700)
    shutil.copy(DATA / "owner/broker/master.key", site.broker)
    (site.broker / "master.key").chmod(0o600)
    site.json("broker restore backup.db")
    old_identity = BrokerIdentity.load(DATA / "owner/broker/identity.json")
    assert BrokerIdentity.load(site.broker / "identity.json") == old_identity
    assert site.json(f"broker job show {OPEN_JOB}")["job"]["state"] == "cancelled"
    assert await run_a_new_build(site) == {"args": ["from-manifest", "new-job"], **SEEN}
    assert site.json("broker audit --head audit-head.jwt")["never_closed"] == []


async def test_the_old_grant_and_open_job_serve_the_old_code_on_the_old_host(site):
    identity = BrokerIdentity.load(site.broker / "identity.json")
    enrolment = Enrolment(site.folder / "host", identity)
    record = enrolment.load()
    async with (
        open_broker(site.broker) as broker,
        serve(broker, LOOPBACK) as server,
        SoftwareTpm(enrolment.tpm_state) as tpm,
    ):
        with closing(TpmQuoter(tpm.tcti, record.ak_handle)) as quoter:
            machine = Machine(tpm.tcti, None, quoter, Platform.from_json(record.platform))
            claims = {"agent": "released", "secrets": ["password"]}
            with pytest.raises(Refused) as refusal:
                await Guest(server.address, identity, machine, **claims).attest(
                    measurement=MEASUREMENT
                )
            assert refusal.value.code == "job-required"

            guest = Guest(server.address, identity, machine, job=OPEN_JOB, **claims)
            await guest.challenge()
            reply = await guest.ask(kbs.ATTEST_PATH, guest.evidence(measurement=MEASUREMENT))
        assert await guest.secret("password", "released") == b"second-password"
    order = json.loads(jwe.decrypt(reply[kbs.EXTENSION]["order"], guest.key))
    assert order["args"] == ["open-job"]
    assert order["inputs"]["/data"]["digest"] == sha256_of(DATA / "input.age")
    assert record.name == "old-host"


@pytest.mark.slow
def test_the_store_keeps_its_records(site):
    secrets = site.json("broker secret list")["secrets"]
    assert {each["name"]: each["version"] for each in secrets} == {
        "model-key": 1,
        "password": 2,
        "signing-key": 1,
    }
    [host] = site.json("broker hosts list")["hosts"]
    assert (host["name"], host["approved"]) == ("old-host", True)
    [revoked] = site.json("broker revoke --list")["revocations"]
    assert (revoked["subject"], revoked["reason"]) == ("ab" * 32, "leaked")
    [budget] = site.json("broker budgets")["budgets"]
    assert (budget["holder"], budget["requests"], budget["max_requests"]) == (CLOSED_JOB, 1, 10)
    jobs = site.json("broker job list")["jobs"]
    assert {job["state"]: job["id"] for job in jobs} == FACTS["jobs"]


async def test_the_admin_credential_still_reads_and_still_cannot_write(site):
    async with open_broker(site.broker) as broker, serve(broker, LOOPBACK, LOOPBACK) as server:
        remote = f"--admin {server.admin_url} --credential credential.json"
        listed = await asyncio.to_thread(site.json, f"broker hosts list {remote}")
        done = await asyncio.to_thread(site.command, f"broker hosts remove old-host {remote}")
    assert [host["name"] for host in listed["hosts"]] == ["old-host"]
    assert done.returncode == 1
    assert "read" in done.stderr


def test_the_policy_reads_the_same_from_the_store_and_from_a_file(site):
    text = (DATA / "policy.toml").read_text()
    assert site.command("broker policy show").stdout.strip().endswith(text.strip())
    assert len(site.json("broker policy history")["versions"]) == 3
    [grant] = parse_policy(text).grants
    assert (grant.agent, grant.measurements, grant.job) == ("released", (MEASUREMENT,), True)
    assert (grant.secrets, grant.audiences) == (
        ("password", "signing-key", "model-key"),
        ("billing",),
    )
    assert (grant.relay["model-key"].host, grant.relay["model-key"].max_requests) == (HOST, 10)


def test_the_identity_keeps_the_fingerprint_that_bundles_pin(site):
    identity = BrokerIdentity.load(site.broker / "identity.json")
    [enrolment] = (DATA / "host" / "enrolments").iterdir()  # cdc18d9 named it by the fingerprint
    assert identity.fingerprint[:32] == enrolment.name
    assert site.json("inspect bundle.tar")["broker"]["fingerprint"] == identity.fingerprint
    printed = site.command("broker identity").stdout
    assert json.loads(printed) == json.loads((site.broker / "identity.json").read_text())


def test_the_bundle_keeps_its_measurement_and_configuration(site):
    bundle = site.json("inspect bundle.tar")
    assert bundle["measurement"] == FACTS["measurements"]["small"]
    assert (bundle["agent"]["name"], bundle["agent"]["env"]) == ("released", {"MODEL": "small"})
    assert [(each["path"], each["mode"], each["sealed"]) for each in bundle["files"]] == [
        ("/data", "read", True),
        ("/out", "write", True),
    ]
    assert [each["name"] for each in bundle["secrets"] if each["relay"]] == ["model-key"]
    assert (bundle["limits"]["memory"], bundle["limits"]["time"]) == (512 * 2**20, 120)


def test_the_manifest_means_what_it_meant(site):
    stand_in = ModelApi("key", HOST)
    (site.folder / "project" / "ca.pem").write_text(stand_in.ca_pem)
    manifest = load_manifest(site.folder / "project")
    assert (manifest.agent.entry, manifest.agent.args) == ("agent.py", ("from-manifest",))
    assert [(rule.host, rule.port) for rule in manifest.network] == [(HOST, 443)]
    assert [(each.env, each.file) for each in manifest.secrets] == [
        ("PASSWORD", None),
        (None, "/run/secrets/signing-key"),
        ("MODEL_KEY", None),
    ]
    assert (manifest.limits.memory, manifest.limits.time) == (512 * 2**20, 120)


def test_the_lock_keeps_every_version_and_hash():
    written, lock = (
        tomllib.loads((DATA / "enclave.lock").read_text()),
        read_lock(DATA / "enclave.lock"),
    )
    assert (lock.requirements, lock.python.sha256) == (
        written["requirements"],
        written["python"]["sha256"],
    )
    assert "cryptography" in {each.name for each in lock.packages}
    assert written["packages"] == [
        {"name": each.name, "version": each.version, "hashes": list(each.hashes)}
        for each in lock.packages
    ]


def test_the_sealed_input_opens_to_its_plaintext(site):
    assert site.json("unseal input.age -o opened")["files"] == 2
    opened = site.folder / "opened"
    assert (opened / "question.txt").read_text() == "Is it covered?"
    assert (opened / "bücher.bin").read_bytes() == bytes(range(256))
    assert (opened / "empty").is_dir()


@pytest.mark.parametrize("source", ["", "--receipt receipt.json"], ids=["store", "file"])
def test_the_sealed_output_opens_against_its_receipt(site, source):
    assert site.json(f"unseal output.age --job {CLOSED_JOB} {source} -o opened")["verified"]
    assert seen_in(site.folder / "opened") == {"args": ["from-manifest", "closed-job"], **SEEN}


@pytest.mark.parametrize("receipt", ["receipt.json", "from-store.json"])
def test_the_receipt_verifies(site, receipt):
    site.json(f"broker receipt {CLOSED_JOB} -o from-store.json")
    held = f"--job {CLOSED_JOB} --measurement {MEASUREMENT} --input input.age --output output.age"
    verdict = site.json(f"verify receipt {receipt} {TRUSTING} {held}")
    assert [check["subject"] for check in verdict["checks"] if not check["passed"]] == []
    seen = verdict["observed_by_broker"]
    assert (seen["host"]["name"], seen["tcb_status"]) == ("old-host", "UpToDate")
    assert sorted(seen["released"]) == ["password", "signing-key"]
    assert [(call["host"], call["status"]) for call in seen["calls"]] == [(HOST, 200)]
    assert verdict["asserted_by_enclave"]["outputs"] == {"/out": sha256_of(DATA / "output.age")}
