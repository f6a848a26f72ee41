"""`enclave ps`, `kill` and `withdraw`, against runs that these tests started."""

import asyncio
import json
import os

import pytest

import enclave as api
from enclave.control import client
from tests.enclave.run.processes import alive, descendants
from tests.support import enclave, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

SLEEPER = "import time; print('up', flush=True); time.sleep(60)"
STUBBORN_TREE = """
    import os, signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        print('up', flush=True)
    time.sleep(60)
"""
TWO_CONNECTIONS = """
    import socket
    def works(port, peer=None):
        try:
            peer = peer or socket.create_connection(('echo.example', port))
            peer.sendall(b'y')
            return peer if peer.recv(1) else None
        except OSError:
            return None
    first, second = works(7), works(8)
    print('up', flush=True)
    try:
        first.recv(1)
    except OSError as error:
        print(type(error).__name__, bool(works(7)), bool(works(8, second)))
"""


async def command(*words, **options):
    return await asyncio.to_thread(enclave, *words, **options)


async def test_ps_lists_a_run_and_kill_ends_its_whole_tree_and_no_other(runs):
    async with runs.beside_a_neighbour() as neighbour:
        before = set(descendants(os.getpid()))
        run = await runs.start(STUBBORN_TREE)
        tree = set(descendants(run.live.jail.pid)) | {run.live.jail.pid}
        assert len(tree - before) == 3  # the supervisor, the agent and its child

        head, *rows = (line.split() for line in (await command("ps")).stdout.splitlines())
        assert head[:4] == ["ID", "AGENT", "STATE", "BACKEND"]
        assert [row[0] for row in rows] == [neighbour.live.id, run.live.id]
        assert rows[1][1:4] == ["probe", "running", runs.backend]

        killed = await command("kill", run.live.id[:8].upper())
        assert (killed.returncode, killed.stdout) == (0, f"Killed {run.live.id} (probe).\n")
        assert alive(tree) == []
        report = (await run).report
        assert (report.outcome, report.exit_code) == ("killed", 137)
        assert (report.code, report.usage.cpu_seconds > 0) == ("killed-by-operator", True)


async def test_kill_all_reaches_only_the_runs_of_its_own_home(runs, tmp_path):
    started = [await runs.start(SLEEPER) for _ in range(2)]
    elsewhere = await command("kill", "--all", env={"ENCLAVE_HOME": tmp_path})
    assert (elsewhere.returncode, elsewhere.stdout) == (0, "No run was killed.\n")
    assert runs.runner.runs() == [run.live for run in started]

    answer = json.loads((await command("kill", "--all", "--json")).stdout)
    assert {each["id"]: each["state"] for each in answer["runs"]} == {
        run.live.id: "ended" for run in started
    }
    assert [(await run).exit_code for run in started] == [137, 137]
    assert runs.runner.runs() == []


@pytest.mark.parametrize("way", ["command", "python"])
async def test_a_withdrawn_rule_closes_its_connections_and_admits_no_more(runs, way):
    run = await runs.start(TWO_CONNECTIONS)
    if way == "python":
        assert run.live.withdraw("echo.example:7") == 1
    else:
        done = await command("withdraw", run.live.id, "ECHO.example.:7")
        assert "Connections closed: 1. Still allowed: echo.example:8." in done.stdout
    report = (await run).report
    assert run.output.seen == b"up\nConnectionResetError False True\n"
    assert (report.outcome, report.withdrawn) == ("exited", ("echo.example:7",))
    assert b"withdrew the rule; connections closed: 1" in run.audit.getvalue()
    assert [each.reason for each in report.denials] == ["its rule was withdrawn from this run"]


async def test_mistakes_are_named_and_change_nothing(runs):
    run = await runs.start(SLEEPER)
    other = f"{int(run.live.id, 16) ^ 2**47:012x}"
    for call, arguments, cause in [
        (client.kill, [""], "is not the id of a run"),
        (client.kill, ["--all"], "is not the id of a run"),
        (client.kill, [other], f"no live run {other}"),
        (client.kill, [other[:3]], "no live run"),
        (client.withdraw, [run.live.id, "echo.example:9"], "Its rules are: echo.example:7, echo"),
        (client.withdraw, [run.live.id, "https://echo.example/"], "neither a host name nor"),
        (client.withdraw, [run.live.id, "x" * 5000], "longer than 4,096 bytes"),
    ]:
        with pytest.raises(api.BadInput, match=cause):
            await asyncio.to_thread(call, *arguments)
    assert run.live.describe()["network"] == ["echo.example:7", "echo.example:8"]
    run.live.withdraw("echo.example")
    assert run.live.describe()["network"] == []
    await run.live.kill()
    assert (await run).report.outcome == "killed"


async def test_a_pool_passes_over_an_enclave_that_was_killed_while_it_waited(runs):
    mounts = {"/out": runs.folder()}
    async with runs.runner.pool(await runs.bundle(), size=1, mounts=mounts) as pool:
        await pool.ready()
        [waiting] = runs.runner.runs()
        assert waiting.describe()["state"] == "waiting"
        await waiting.kill()
        assert (await pool.run(args=["print(1)"])).stdout == b"1\n"
    await until(lambda: not runs.runner.runs())
