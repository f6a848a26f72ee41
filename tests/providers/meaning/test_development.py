"""A manifest's rules under `enclave run --dev`, with the developer as the owner."""

import asyncio
import json
import re
import subprocess

import pytest

from tests.agents import write_agent
from tests.attest.relay.meaning.providers import Provider
from tests.attest.relay.support import HOST, KEY, Upstream
from tests.attest.relay.test_runs import CA_FILE
from tests.deployment import succeed
from tests.support import ENCLAVE, enclave

pytestmark = pytest.mark.slow

AGENT = f"""
import openai

client = openai.OpenAI(base_url="https://{HOST}/v1")
said = [{{"role": "user", "content": "Hi."}}]
for chunk in client.chat.completions.create(model="small", messages=said, stream=True):
    print(chunk.choices[0].delta.content)
print(client.responses.create(model="small", input="Pay Ann.").output_text)
try:
    client.chat.completions.create(model="large", messages=said)
except openai.PermissionDeniedError as error:
    print(error.code)
"""


async def test_the_developer_approves_a_call_and_the_receipt_shows_the_run(tmp_path):
    relay = {"host": HOST, "allow": ["POST /v1/**"], "approve": ["POST /v1/responses"]}
    relay |= {"models": ["small"], "max_tokens": 50_000, "per": "30d"}
    manifest = write_agent(
        tmp_path / "agent",
        AGENT,
        files_in_folder=CA_FILE | {"requirements.txt": "openai\n"},
        network=[{"host": HOST, "ca": "ca.pem"}],
        secrets=[{"name": "key", "env": "OPENAI_API_KEY", "relay": relay}],
        attestation={"tpm": False},
    )
    (tmp_path / "key").write_text(KEY)
    receipt = tmp_path / "receipt.json"

    def develop(port):
        words = ["run", "--dev", manifest.parent, "--secret", f"key={tmp_path / 'key'}"]
        words += ["--connect-to", f"::127.0.0.1:{port}", "--receipt", receipt]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*ENCLAVE, *map(str, words)], **pipes) as run:
            try:
                told = next(line for line in run.stderr if "waits for your approval" in line)
                command = re.search("`enclave (.+)`", told)[1].split()
                assert '"input":"Pay Ann."' in succeed(enclave(*command))
                succeed(enclave("broker", "approve", "--dev", command[-1]))
                return run.communicate(timeout=60)
            finally:
                run.terminate()

    async with Upstream(HOST) as upstream:
        upstream.reply = Provider()
        out, err = await asyncio.to_thread(develop, upstream.port)
    assert out.split() == ["Hello.", "Hello.", "model-not-allowed"], err
    assert 'relay.models = ["small", "large"]' in err
    verdict = json.loads(succeed(enclave("verify", "receipt", receipt, "--dev", "--json")))
    [use], [held] = (verdict["observed_by_broker"][key] for key in ("models", "approvals"))
    assert (use["model"], use["input_tokens"], use["output_tokens"]) == ("small", 60, 24)
    assert (held["decided_by"], held["sent"]) == ("credential:developer", True)
    assert succeed(enclave("broker", "approvals", "--dev")) == "No call is waiting.\n"
