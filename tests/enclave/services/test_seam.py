"""A service that the runner has never heard of works by its line in the table alone."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

import enclave
from enclave.events.report import Ending
from enclave.jail.spec import Listen
from enclave.services import SERVICES, RunService
from tests.agents import probe, write_agent

CALL = """
    import socket, time
    with socket.create_connection(('127.77.255.1', 7001)) as service:
        service.sendall({word!r} + b'\\n')
        print(service.makefile().readline() or time.sleep(60))
"""


class Shouter(RunService):
    """Answers a line in capitals, and halts the run at the word "stop"."""

    listeners = (Listen("127.77.255.1", 7001),)

    @asynccontextmanager
    async def serving(self, run):
        self.heard = []

        async def answer(reader, writer):
            self.heard.append(word := (await reader.readline()).decode().strip())
            if word == "stop":
                run.halt(Ending("killed", "shouted-down", "The agent said stop."))
            else:
                writer.write(word.upper().encode())
            writer.close()

        listener = run.jail.sockets[self.listeners[0]].dup()
        async with await asyncio.start_server(answer, sock=listener):
            yield

    def account(self, report, ended):
        return replace(report, limits={**report.limits, "words": len(self.heard)})


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seam")
    manifest = write_agent(folder / "agent", attestation={"tpm": False})
    return asyncio.run(enclave.build(manifest, folder / "probe.bundle", dev=True)).path


@pytest.fixture
async def run(bundle, monkeypatch):
    monkeypatch.setitem(SERVICES, f"{__name__}:Shouter", lambda config: config.agent.host_args)
    async with enclave.Runner(dev=True) as runner:
        yield lambda word: runner.run(bundle, args=probe(CALL.format(word=word)))


async def test_an_agent_talks_to_a_service_from_the_table(run):
    result = await run(b"hello")
    assert (result.exit_code, result.stdout, result.report.limits["words"]) == (0, b"HELLO\n", 1)


async def test_a_service_can_halt_the_run(run):
    report = (await run(b"stop")).report
    assert (report.outcome, report.code, report.exit_code) == ("killed", "shouted-down", 137)


async def test_a_service_can_refuse_the_run_before_its_agent_starts(run, monkeypatch):
    async def refuse(self, job):
        raise enclave.BadInput(f"Not job {job}.")

    monkeypatch.setattr(Shouter, "prepare", refuse)
    with pytest.raises(enclave.BadInput, match=r"Not job [0-9a-f]{32}"):
        await run(b"hello")


async def test_a_service_that_fails_ends_the_run(run, monkeypatch):
    async def fail(self, run):
        await run.progress.started.wait()
        jails.append(run.jail)
        raise OSError("broken")

    jails = []
    monkeypatch.setattr(Shouter, "watch", fail)
    with pytest.raises(ExceptionGroup) as failure:
        await run(b"")
    assert failure.group_contains(OSError, match="broken")
    assert jails[0].has_ended


async def test_a_service_that_the_bundle_does_not_use_is_not_imported(run, monkeypatch, tmp_path):
    (tmp_path / "unused_service.py").write_text("from enclave.services import RunService")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(SERVICES, "unused_service:RunService", lambda config: config.sealed)
    assert (await run(b"hello")).exit_code == 0
    assert "unused_service" not in sys.modules
    monkeypatch.setitem(SERVICES, "unused_service:RunService", lambda _: True)
    assert (await run(b"hello")).exit_code == 0
    assert sys.modules.pop("unused_service")
