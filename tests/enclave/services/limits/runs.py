"""End-to-end runs on each backend, for the tests of limits and of control."""

import asyncio
import io
from contextlib import asynccontextmanager

import pytest

import enclave
from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.run.scene import Watched
from tests.enclave.services.gateway.support import echo, serving

MIB = 2**20
# Each start under Gramine takes a CPU-second, so the quick suite has only a few of them.
BACKENDS = ["sim", pytest.param("gramine-direct", marks=[needs_gramine, pytest.mark.slow])]
# Runs until SIGTERM, then shows that it can still start a thread, allocate, write and connect.
NEIGHBOUR = """
    import signal, socket, threading, time
    def work():
        with socket.create_connection(('echo.example', 7)) as peer, open('/out/mine', 'wb') as file:
            peer.sendall(b'well')
            file.write(peer.recv(4) + bytes(2**20))
        print(open('/out/mine').read(4))
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
    print('up', flush=True)
    while not asked:
        time.sleep(0.02)
    threading.Thread(target=work).start()
"""


class Runs:
    def __init__(self, runner, backend, folders):
        self.runner, self.backend, self._folders = runner, backend, folders
        self._bundles = {}
        self.extra_files = {}

    async def bundle(self, **limits):
        key = tuple(limits.items())
        if key not in self._bundles:
            folder = self._folders.mktemp("probe")
            manifest = write_agent(
                folder / "agent",
                files=[{"path": "/out", "mode": "write"}],
                network=[{"host": "echo.example", "port": port} for port in (7, 8)],
                attestation={"tpm": False},
                limits=limits,
                files_in_folder=self.extra_files,
            )
            options = {"dev": True, "gramine": self.backend != "sim"}
            self._bundles[key] = await enclave.build(manifest, folder / "probe.bundle", **options)
        return self._bundles[key].path

    async def run(self, code, limits=None, out=None, **options):
        bundle, mounts = await self.bundle(**limits or {}), {"/out": out or self.folder()}
        return await self.runner.run(bundle, args=probe(code), mounts=mounts, **options)

    async def start(self, code, limits=None, **options):
        """The task of a run that has printed a line, with its `live` run, `output` and `audit`."""
        output, launched, audit = Watched(), [], io.BytesIO()
        options |= {"stdout": output, "on_launch": launched.append, "audit": audit}
        running = self.run(code, limits, **options)
        task = asyncio.create_task(running)
        waiting = asyncio.create_task(output.written.wait())
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        assert output.seen, task.result()
        task.live, task.output, task.audit = launched[0], output, audit
        return task

    @asynccontextmanager
    async def beside_a_neighbour(self):
        stop = asyncio.Event()
        neighbour = await self.start(NEIGHBOUR, stop=stop)
        try:
            yield neighbour
        finally:
            stop.set()
            result = await neighbour
        assert (result.exit_code, neighbour.output.seen) == (0, b"up\nwell\n"), result

    def folder(self):
        return self._folders.mktemp("out")


@asynccontextmanager
async def runs_on(backend, folders):
    async with serving(echo) as port:
        reroute = [f"echo.example:{each}:127.0.0.1:{port}" for each in (7, 8)]
        async with enclave.Runner(dev=True, backend=backend, connect_to=reroute) as runner:
            yield Runs(runner, backend, folders)
