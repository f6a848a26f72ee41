"""However a secret's value arrives, the agent gets the same bytes."""

import asyncio
import subprocess

import pytest

from tests.agents import write_agent
from tests.support import ENCLAVE, enclave

SECRETS = [{"name": "key", "env": "KEY"}, {"name": "pem", "file": "/run/secrets/pem"}]
# Only the lengths and sums, since the console masks a value.
SHOW = """
import os
for value in (os.environb[b"KEY"], open("/run/secrets/pem", "rb").read()):
    print(len(value), sum(value))
"""
CASES = [
    ("sk-123\r\n".encode("utf-16"), b"sk-123"),
    ("sk-123\n".encode("utf-8-sig"), b"sk-123"),
    (b"first\nsecond\n", b"first\nsecond\n"),
]


def shown(value):
    return f"{len(value)} {sum(value)}\n" * 2


def run_dev(folder, saved):
    (folder / "value").write_bytes(saved)
    manifest = write_agent(folder / "agent", SHOW, secrets=SECRETS)
    given = [f"--secret={secret['name']}={folder / 'value'}" for secret in SECRETS]
    return enclave("run", manifest, "--dev", *given)


@pytest.mark.slow
@pytest.mark.parametrize(("saved", "value"), CASES)
async def test_a_rehearsal_gives_what_a_broker_does(scene, tmp_path, saved, value):
    for name in ("key", "pem"):
        await scene.broker.set_secret("probe", name, saved)
    assert (await scene.run(SHOW)).stdout.decode() == shown(value)
    assert (await asyncio.to_thread(run_dev, tmp_path, saved)).stdout == shown(value)


@pytest.mark.slow
def test_lines_in_utf_16_are_refused_at_once(deployment, tmp_path):
    saved = "first\r\nsecond\r\n".encode("utf-16")
    words = ["broker", "secret", "set", "probe/pem", "--dir", deployment.broker]
    stored = subprocess.run([*ENCLAVE, *words], input=saved, capture_output=True)
    assert (stored.returncode, b"saved as UTF-16" in stored.stderr) == (2, True)
    rehearsed = run_dev(tmp_path, saved)
    assert (rehearsed.returncode, "saved as UTF-16" in rehearsed.stderr) == (125, True)
