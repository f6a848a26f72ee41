"""The example agent from its owner to an auditor, by the commands that users type."""

import asyncio
import json
import os
import platform
import shutil

from sim.model_api import ModelApi
from tests.deployment import Deployment, succeed
from tests.support import REPOSITORY

EXAMPLE = REPOSITORY / "manifests" / "claims-triage"
SAYS_ITS_VERSION = "\nimport platform\nprint('Python', platform.python_version())\n"


def copy_example(folder, ca_pem):
    """The example, with both folders sealed and the stand-in's certificate trusted."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("out", "enclave.lock"))
    (folder / "stand-in.pem").write_text(ca_pem)
    manifest = (EXAMPLE / "enclave.toml").read_text()
    manifest = manifest.replace("[[network]]\n", '[[network]]\nca = "stand-in.pem"\n')
    manifest = manifest.replace('mode = "write"', 'mode = "write"\nsealed = true')
    manifest = manifest.replace('mode = "measured"', 'mode = "read"\nsealed = true')
    (folder / "enclave.toml").write_text(manifest)
    (folder / "agent.py").write_text((EXAMPLE / "agent.py").read_text() + SAYS_ITS_VERSION)


def do_the_job(deployment, backend, api, key):
    owner, host = deployment.owner, deployment.host
    copy_example(owner / "agent", api.ca_pem)
    identity = deployment.broker / "identity.json"
    packaging, waiver = ([], []) if backend == "sim" else (["--gramine"], ["--waive", "console"])
    deployment.as_owner("build", "agent", "-o", host / "bundle", "--broker", identity, *packaging)
    deployment.as_owner("broker", "secret", "set", "claims-triage/model-key", stdin=key)
    deployment.as_owner("broker", "allow", host / "bundle", *waiver)
    deployment.as_owner("seal", "agent/data", "-o", host / "data.age")
    order = ["claims-triage", "--input", f"/data={host / 'data.age'}", "--output", "/out", "--json"]
    job = json.loads(deployment.as_owner("broker", "job", "create", *order))["id"]

    (host / "out").mkdir()
    reroute = ["--connect-to", f"api.openai.com:443:127.0.0.1:{api.port}"]
    with deployment.serving("127.0.0.1:0", *reroute) as url:
        deployment.enrol(url)
        words = ["--broker", url, "--job", job, "--backend", backend, "--report", "report.json"]
        words += ["--mount", "/data=data.age", "--mount", "/out=out", "--receipt", "receipt.json"]
        said = succeed(deployment.as_host("run", "bundle", *words))
    assert f"Python {platform.python_version()}\n" in said
    report = json.loads((host / "report.json").read_text())
    assert (report["backend"], report["secrets_relayed"]) == (backend, ["model-key"])
    assert (api.requests > 0, api.refused) == (True, 0)
    [output] = (host / "out").glob("*.out.age")
    assert b"C-1001" not in output.read_bytes()

    deployment.as_owner("unseal", host / "out", "--job", job, "-o", "results")
    assert (owner / "results" / "report.md").read_text().count("## C-100") == 3
    files = ["--bundle", host / "bundle", "--input", host / "data.age", "--output", output]
    trust = ["--broker", identity, "--root", deployment.broker / "simulated-root.pem"]
    verdict = deployment.as_owner(
        "verify", "receipt", host / "receipt.json", *files, *trust, "--json"
    )
    assert json.loads(verdict)["ok"]


async def test_a_sealed_job_spends_a_relayed_key_and_its_receipt_verifies(tmp_path, backend):
    key = f"sk-{os.urandom(16).hex()}"
    async with ModelApi(key) as api:
        await asyncio.to_thread(do_the_job, Deployment(tmp_path), backend, api, key)
