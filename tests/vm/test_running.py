"""`--backend vm`, with real boots. All that needs no boot is in tests/enclave/vm."""

import asyncio
import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest

import enclave
from enclave.base.home import state_folder
from enclave.bundle.read import hash_bundle
from enclave.dev.callers import caller_files
from enclave.dev.home import DevelopmentHome
from tests.agents import probe, write_agent
from tests.enclave.run.processes import alive, descendants
from tests.support import ENCLAVE, eventually
from tests.support import enclave as command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

WHOLE = """
    import enclave_agent, os, socket, stat
    print(os.environ['KEY'][::-1], open('/in/note').read(), file=open('/out/seen', 'w'))
    print(enclave_agent.run_code('print(6 * 7)').stdout, file=open('/plain/room', 'w'), end='')
    print(os.uname().release, sys.stdin.read())
    print(sorted(os.listdir('/dev')), os.path.exists('/sys'), [n for _, n in socket.if_nameindex()])
    held = [f'/proc/{pid}/fd/{n}' for pid in ('self', os.getppid()) for n in range(99)]
    devices = {os.stat(each).st_rdev for each in held if os.path.exists(each)}
    print(devices <= {0, os.stat('/dev/null').st_rdev})
"""
JAILS_DEVICES = "core fd full null ptmx pts random shm stderr stdin stdout tty urandom zero"


def test_a_first_run_sets_up_the_rest_and_its_agent_reaches_no_device(tmp_path):
    files = [{"path": "/in", "mode": "read", "sealed": True}]
    files += [
        {"path": "/out", "mode": "write", "sealed": True},
        {"path": "/plain", "mode": "write"},
    ]
    secrets = [{"name": "key", "env": "KEY"}]
    write_agent(tmp_path / "a", agent={"host_stdin": True}, files=files, secrets=secrets, exec={})
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "note").write_text("sealed")
    words = ["--input=/in=in", "--mount=/out=out", "--mount=/plain=plain", "--report=report.json"]
    here = {"env": {"KEY": "a-secret", "ENCLAVE_HOME": tmp_path / "home"}, "cwd": tmp_path}
    run = ["run", "a", "--dev", "--backend=vm", "--vm-cpus=1", *words, "--", *probe(WHOLE)]
    done = command(*run, stdin="typed", **here)
    assert done.returncode == 0, done.stderr
    kernel, devices, holds_none = done.stdout.splitlines()
    assert kernel.split()[0] != os.uname().release
    assert (kernel.split()[1], holds_none) == ("typed", "True")
    assert devices == f"{JAILS_DEVICES.split()} False ['lo']"
    assert (tmp_path / "plain" / "room").read_text() == "42\n"
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["enforcement"]["memory"] == "cgroup v2 (default)"
    assert command("unseal", "out", "--dev", "-o", "opened", **here).returncode == 0
    assert (tmp_path / "opened" / "seen").read_text() == "terces-a sealed\n"


async def test_a_pooled_vm_serves_a_caller_and_then_meets_its_memory_limit(tmp_path):
    code = """
        import socket
        with socket.create_server(('127.0.0.1', 8000)) as server:
            caller, _ = server.accept()
            caller.sendall(caller.recv(9).upper())
            caller.recv(1)
        held = [b'x' * 2**24 for _ in range(99)]
    """
    listen = [{"port": 8000, "names": ["localhost"], "public": True}]
    manifest = write_agent(tmp_path / "a", code, listen=listen, limits={"memory": "128MiB"})
    bundle = (await enclave.build(manifest, tmp_path / "bundle", dev=True)).path
    files = await caller_files(DevelopmentHome(state_folder()).broker, hash_bundle(bundle).config)
    published = asyncio.get_running_loop().create_future()
    async with (
        enclave.Runner(dev=True, backend="vm", vm=enclave.VmOptions(cpus=1)) as runner,
        runner.pool(bundle, size=1) as pool,
    ):
        await pool.ready()
        assert [run.describe()["state"] for run in runner.runs()] == ["waiting"]
        running = asyncio.create_task(
            pool.run(publish=["127.0.0.1:0:8000"], on_published=published.set_result)
        )
        reader, writer = await asyncio.open_connection(
            *(await published)[0].address,
            ssl=ssl.create_default_context(cafile=files.ca),
            server_hostname="localhost",
            ssl_handshake_timeout=300,
        )
        writer.write(b"ping")
        assert await reader.readexactly(4) == b"PING"
        writer.close()
        report = (await running).report
    assert (report.outcome, report.enforcement["memory"]) == ("memory-limit", "cgroup v2")


def test_qemu_and_swtpm_are_confined_and_end_with_a_runner_that_is_killed(tmp_path):
    def confined():
        return [pid for pid, words in descendants(runner.pid).items() if b"fd=0" in words]

    write_agent(tmp_path / "a", "pass", attestation={"tpm": False})
    with subprocess.Popen([*ENCLAVE, "run", tmp_path / "a", "--dev", "--backend=vm"]) as runner:
        try:
            eventually(lambda: len(confined()) == 2, 600)
            for pid in confined():
                assert "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()
                assert not Path(f"/proc/{pid}/root{state_folder()}").exists()
                interfaces = Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
                assert [line.split()[0] for line in interfaces] == ["lo:"]
            started = descendants(runner.pid)
        finally:
            runner.kill()
    eventually(lambda: not alive(started))
