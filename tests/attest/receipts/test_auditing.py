"""Receipts of real runs, checked as docs/how-to/audit-a-run.md says, with no shared state."""

import json
import shutil

import pytest

from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.backends.gramine.support import needs_gramine
from tests.support import enclave

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("gramine", [False, pytest.param(True, marks=needs_gramine)])
def test_an_auditor_rebuilds_the_bundle_and_verifies_a_real_run(tmp_path, gramine):
    site, desk = Deployment(tmp_path), tmp_path / "auditor"
    source = write_agent(site.owner / "agent", secrets=[{"name": "key", "env": "KEY"}]).parent
    packaging, backend = (["--gramine"], "gramine-direct") if gramine else ([], "sim")
    identity = site.broker / "identity.json"
    site.as_owner("build", source, "-o", "agent.bundle", "--broker", identity, *packaging)
    site.as_owner("broker", "allow", "agent.bundle", *["--waive", "console,host_args"] * gramine)
    site.as_owner("broker", "secret", "set", "probe/key", stdin="sk-canary-0123456789")
    bundle = site.ship("agent.bundle")
    with site.serving() as url:
        site.enrol(url)
        words = ["--broker", url, "--backend", backend, "--receipt", "receipt.json"]
        done = site.as_host("run", bundle, *words, "--", "raise SystemExit(3)")
        assert done.returncode == 3, done.stderr

    shutil.copytree(source, desk / "my-agent")
    for file in (identity, site.broker / "simulated-root.pem", bundle, site.host / "receipt.json"):
        shutil.copy(file, desk)

    def as_auditor(*words):
        cold = {} if gramine else {"ENCLAVE_CACHE": desk / "cache"}  # once is enough
        return enclave(*words, env={"ENCLAVE_HOME": desk / "state", **cold}, cwd=desk)

    def rebuild_and_verify():
        broker = ["--broker", "identity.json"]
        succeed(
            as_auditor("build", "my-agent", "-o", "mine.bundle", *broker, "--locked", *packaging)
        )
        words = ["--root", "simulated-root.pem", "--bundle", "mine.bundle", "--json"]
        return json.loads(as_auditor("verify", "receipt", "receipt.json", *broker, *words).stdout)

    answer = rebuild_and_verify()
    assert answer["ok"], (answer, as_auditor("diff", "agent.bundle", "mine.bundle").stdout)
    seen = answer["observed_by_broker"]
    assert (seen["released"], seen["host"]["name"]) == (["key"], "the-host")
    assert answer["asserted_by_enclave"]["exit_status"] == 3
    assert answer["reported_by_host"]["backend"] == backend
    assert answer["tpm"]["pcrs"]["sha256"]
    sbom = json.loads(succeed(as_auditor("inspect", "mine.bundle", "--sbom")))
    assert ("Gramine" in [each["name"] for each in sbom["components"]]) == gramine

    (desk / "my-agent" / "agent.py").write_text("print('what the owner says that it ran')\n")
    assert rebuild_and_verify()["code"] == "measurement-mismatch"
    assert "/app/agent.py" in as_auditor("diff", "agent.bundle", "mine.bundle").stdout


def test_a_development_run_is_verified_with_dev_alone(tmp_path):
    receipt = tmp_path / "receipt.json"
    manifest = write_agent(tmp_path / "agent", "pass")
    succeed(enclave("run", manifest, "--dev", "--receipt", receipt))
    said = succeed(enclave("verify", "receipt", receipt, "--dev"))
    assert said.startswith("SIMULATED")
    assert "finished normally" in said


def test_a_real_sealed_output_matches_its_receipt_until_a_byte_changes(tmp_path):
    receipt, out = tmp_path / "receipt.json", tmp_path / "out"
    out.mkdir()
    files = [{"path": "/out", "mode": "write", "sealed": True}]
    manifest = write_agent(tmp_path / "agent", "open('/out/a', 'w').close()", files=files)
    succeed(enclave("run", manifest, "--dev", "--mount", f"/out={out}", "--receipt", receipt))
    [sealed] = out.iterdir()
    words = ["verify", "receipt", receipt, "--dev", "--output", f"/out={sealed}"]
    assert "The given files match /out." in succeed(enclave(*words))
    sealed.write_bytes(sealed.read_bytes() + b"\0")
    assert "is not this run's output at /out" in enclave(*words).stderr
