"""Gramine is optional, and makes system calls that Python alone does not."""

import subprocess
from pathlib import Path

import pytest

from enclave.jail.spec import Listen, Mount
from tests.enclave.jail.harness import PYTHON, run, shell

PROGRAM = """
import asyncio, os, socket
if os.fork() == 0:
    os._exit(3)
socket.create_connection(("127.0.0.2", 7001))
print(os.waitstatus_to_exitcode(os.wait()[1]), asyncio.run(asyncio.to_thread(abs, -4)))
"""
MANIFEST = f"""
libos.entrypoint = "{Path(PYTHON).resolve()}"
loader.argv = ["python3", "-I", "-S", "/app/main.py"]
loader.env.LD_LIBRARY_PATH = "/lib:/usr/lib/x86_64-linux-gnu"
loader.insecure__disable_aslr = true
sys.stack.size = "2M"
fs.mounts = [
  {{ path = "/lib", uri = "file:{{{{ gramine.runtimedir() }}}}" }},
  {{ path = "/usr", uri = "file:/usr" }},
  {{ path = "/app", uri = "file:/app" }},
]
sgx.allowed_files = ["file:/"]
"""


@pytest.mark.slow
@pytest.mark.gramine
async def test_gramine_runs_python_in_the_jail(folder):
    (folder / "main.py").write_text(PROGRAM)
    (folder / "template").write_text(MANIFEST)
    subprocess.run(["gramine-manifest", "template", "python.manifest"], cwd=folder, check=True)
    mounts = [
        Mount(folder, "/app"),
        Mount(Path("/sys/devices/system"), "/sys/devices/system", trusted=True),
    ]
    spec = shell(
        "exec gramine-direct python",
        mounts=mounts,
        cwd="/app",
        listeners=[Listen("127.0.0.2", 7001)],
    )
    ran = await run(spec)
    assert (ran.exit.code, ran.output.splitlines()[-1]) == (0, "3 4"), ran.output
