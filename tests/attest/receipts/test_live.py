"""The receipt of a real job, with a sealed input and output and calls through the relay."""

import asyncio
import json
import shutil

import pytest

from tests.agents import write_agent
from tests.attest.receipts.test_command import Page
from tests.attest.relay.support import HOST, KEY, Upstream
from tests.attest.relay.test_runs import CA_FILE, CALL, relayed
from tests.deployment import Deployment, succeed
from tests.enclave.services.sealed.support import write_tree
from tests.support import enclave

pytestmark = pytest.mark.slow

AGENT = f"""{CALL}
import sys
seen = [open("/data/note").read(), *sys.argv[1:], call().status, call("/v1/canary").status]
open("/out/seen", "w").write(repr(seen))
"""


async def test_an_auditor_checks_a_jobs_files_and_reads_its_calls(tmp_path):
    async with Upstream(HOST) as upstream:
        await asyncio.to_thread(order_run_and_audit, Deployment(tmp_path), upstream.port)


def order_run_and_audit(site, port):
    modes = {"/data": "read", "/out": "write"}
    manifest = write_agent(
        site.owner / "agent",
        AGENT,
        files_in_folder=CA_FILE,
        files=[{"path": path, "mode": mode, "sealed": True} for path, mode in modes.items()],
        network=[{"host": HOST, "ca": "ca.pem"}],
        secrets=[relayed("key", HOST, "POST /v1/chat", file="/run/secrets/key")],
        attestation={"tpm": False},
    )
    bundle = site.publish(manifest, "agent.bundle")
    site.as_owner("broker", "secret", "set", "probe/key", stdin=KEY)
    for name in ("given", "other"):
        site.as_owner("seal", write_tree(site.owner / name, {"note": name.encode()}))
    terms = ["--input", "/data=given.age", "--output", "/out", "--", "canary"]
    job = site.as_owner("broker", "job", "create", "probe", *terms).strip()
    shutil.copy(site.owner / "given.age", site.host)
    (site.host / "out").mkdir()
    with site.serving("127.0.0.1:0", "--connect-to", f"{HOST}:443:127.0.0.1:{port}") as url:
        site.enrol(url)
        words = ["--mount", "/data=given.age", "--mount", "/out=out", "--receipt", "receipt.json"]
        succeed(site.as_host("run", bundle, "--broker", url, "--job", job, *words))
    [output] = (site.host / "out").iterdir()
    site.as_owner("unseal", output, "--job", job, "-o", "results")
    assert (site.owner / "results" / "seen").read_text() == "['given', 'canary', 200, 403]"

    def verify(*words):
        words += ("--broker", site.broker / "identity.json", "--job", job.upper())
        words += ("--root", site.broker / "simulated-root.pem", "--bundle", bundle)
        return enclave("verify", "receipt", site.host / "receipt.json", *words, cwd=site.owner)

    held = "--input", "/data=given.age", "--output", output
    said = succeed(verify(*held, "--html", "page.html"))
    for words in ("files match /data.", "files match /out.", f"1 to {HOST} with key\n"):
        assert words in said
    assert f"1 to {HOST} with key, refused or cut short: call-not-allowed" in said
    page = Page(site.owner / "page.html").texts
    assert page.count(f"POST {HOST} (path withheld)") == 2
    assert {"200", "0 / 4", "refused: call-not-allowed"} < set(page)
    everything = succeed(verify("--json")) + said + "".join(page)
    assert "canary" not in everything
    assert KEY not in everything
    for wrong in ("other.age", "/out=given.age", output):
        assert json.loads(verify("--json", "--input", wrong).stdout)["code"] == "input-mismatch"
