"""Real programs and packages that lean on what the shim supplies."""

import socket
import subprocess

import pytest

from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.builder.machine.test_git_and_node import routes, served
from tests.tools import tool

__all__ = ["routes", "served"]
pytestmark = [pytest.mark.slow, needs_gramine]

CLONES = """
import subprocess
subprocess.run(['git', 'clone', '-q', 'https://git.example.test/part', '/out/part'], check=True)
SHELL = "console.log(require('m'), child_process.execSync('git log --format=%s; (echo b)') + '')"
env = {'NODE_PATH': '/app/lib/node_modules', 'PATH': '/usr/bin'}
subprocess.run(['node', '-e', SHELL], cwd='/out/part', env=env)
"""
LOCKS = """
import os, filelock, portalocker
for path in '/tmp/lock', '/out/lock':
    with portalocker.Lock(path, timeout=300):
        if not os.fork():
            try:
                filelock.FileLock(path).acquire(timeout=0)
            except filelock.Timeout:
                print('held', flush=True)
            os._exit(0)
        os.wait()
    with filelock.FileLock(path, timeout=0):
        print('free')
"""
CHANNELS = """
import grpc
ends, apart = set(), [('grpc.use_local_subchannel_pool', 1)]
for _ in range(150):
    with grpc.insecure_channel('rpc.example.test:9', apart) as channel:
        try:
            channel.unary_unary('/no/answer')(b'', timeout=0.05)
        except grpc.RpcError as error:
            ends.add(error.code().name)
print(*ends)
"""


def test_git_clones_into_a_sealed_folder_and_node_runs_it(enclave_sim, served, routes, tmp_path):
    tool("node")
    manifest = write_agent(
        tmp_path / "agent",
        CLONES,
        agent={"programs": ["git", "node"]},
        files_in_folder={"lib/node_modules/m/index.js": "module.exports = 7"},
        files=[{"path": "/out", "mode": "write", "sealed": True}],
        network=[{"host": "git.example.test", "ca": str(served / "ca.pem")}],
    )
    result = enclave_sim.run(manifest, backend="gramine-direct", connect_to=routes)
    assert (result.stdout.split(), result.stderr) == ([b"7", b"first", b"b"], b"")
    assert (result.outputs["/out"] / "part/inner.txt").read_text() == "inner"
    subprocess.run(["git", "-C", result.outputs["/out"] / "part", "fsck", "--strict"], check=True)


@pytest.fixture(scope="module")
def with_packages(tmp_path_factory):
    return write_agent(
        tmp_path_factory.mktemp("packages") / "agent",
        files_in_folder={"requirements.txt": "filelock\ngrpcio\nportalocker\n"},
        files=[{"path": "/out", "mode": "write"}],
        network=[{"host": "rpc.example.test", "port": 9}],
    )


def test_portalocker_and_filelock_exclude_each_other(enclave_sim, with_packages):
    result = enclave_sim.run(with_packages, backend="gramine-direct", args=probe(LOCKS))
    assert (result.stdout.split(), result.stderr) == ([b"held", b"free"] * 2, b"")


def test_every_grpc_channel_connects(enclave_sim, with_packages):
    """The server only listens, so a channel that has connected waits until its deadline."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as server:
        route = f"rpc.example.test:9:127.0.0.1:{server.getsockname()[1]}"
        options = {"backend": "gramine-direct", "connect_to": [route]}
        result = enclave_sim.run(with_packages, args=probe(CHANNELS), **options)
    assert result.stdout == b"DEADLINE_EXCEEDED\n", result.stderr
