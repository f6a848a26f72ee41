import asyncio
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from enclave.config import Limits
from enclave.jail import launch
from enclave.jail.cgroups import own_parents
from enclave.jail.launch import start_jail
from enclave.jail.spec import Listen
from tests.enclave.jail.harness import Runner, processes_naming, python, run, shell
from tests.support import until


@pytest.fixture
def marker():
    return f"600.{int.from_bytes(os.urandom(6))}"


def lingering(marker, **fields):
    """Ignores SIGTERM, and has a child in a session of its own."""
    script = f"trap '' TERM; setsid sleep {marker} & sleep {marker}"
    return shell(script, files={f"/{marker}": b""}, **fields)


def sleepers(marker):
    return len(processes_naming(f"sleep\0{marker}\0"))


def holdings():
    groups = [g for p in own_parents().values() for g in p.folder.glob(f"enclave-{os.getpid()}-*")]
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    return set(os.listdir("/proc/self/fd")), Path("/proc/self/mounts").read_text(), groups, children


@pytest.mark.parametrize(
    ("script", "code", "signalled"),
    [("true", 0, False), ("exit 137", 137, False), ("kill -9 $$", 137, True)],
)
def test_an_exit_code_is_told_from_a_signal(jailed, script, code, signalled):
    ended = jailed(shell(script)).exit
    assert (ended.code, ended.signalled, ended.limit) == (code, signalled, None)


def test_orphans_are_reaped_and_end_with_the_program(jailed, marker):
    script = f"""
        orphan=$(sh -c 'true & echo $!')
        while [ -e /proc/$orphan ]; do sleep 0.01; done
        setsid sleep {marker} & exit 3"""
    assert jailed(shell(script)).exit.code == 3
    assert not processes_naming(marker)


async def test_terminate_reaches_the_program(marker):
    async with start_jail(shell(f"trap 'exit 42' TERM; sleep {marker} & wait")) as jail:
        await until(lambda: sleepers(marker))
        assert Path(f"/proc/{jail.pid}/cmdline").read_bytes().startswith(b"/bin/sh")
        jail.terminate()
        assert (await jail.wait()).code == 42
    jail.terminate()


async def test_kill_ends_the_whole_tree(marker):
    async with start_jail(lingering(marker)) as jail:
        await until(lambda: sleepers(marker) == 2)
        with pytest.raises(TimeoutError):  # which must not spoil the next wait
            await asyncio.wait_for(jail.wait(), 0.001)
        jail.kill()
        ended = await jail.wait()
        assert (ended.code, ended.signalled, ended.limit) == (137, True, None)
        assert not sleepers(marker)


async def test_cancelling_at_each_step_leaves_nothing(marker):
    limits = Limits(memory=2**27, processes=20, time=600)
    spec = lingering(marker, listeners=[Listen("127.0.0.2", 80)], limits=limits)
    started = []

    async def hold():
        async with start_jail(spec) as jail:
            started.append(jail)
            await jail.wait()

    before = holdings()
    for delay in itertools.count():
        task = asyncio.create_task(hold())
        await asyncio.sleep(delay**2 / 2000)
        while not task.done():  # again and again, as an impatient user does
            task.cancel()
            await asyncio.sleep(0.001)
        assert task.cancelled()
        assert not processes_naming(marker)
        assert holdings() == before
        if len(started) == 2:
            break
    assert (await started[0].wait()).signalled


def fork_runner(spec):
    if (pid := os.fork()) == 0:
        try:
            thread = threading.Thread(target=asyncio.run, args=[run(spec)])
            thread.start()
            thread.join()
        finally:
            os._exit(1)
    return pid


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("step", [2e-3, pytest.param(5e-5, marks=pytest.mark.slow)])
async def test_kill_9_of_the_runner_at_any_moment_leaves_nothing(marker, step):
    await run(shell("true"))  # so that no fork has a filter to compile
    delay, was_running = 0, 0
    while was_running < 2:
        runner = fork_runner(lingering(marker))
        time.sleep(delay)
        os.kill(runner, signal.SIGSTOP)
        was_running += bool(sleepers(marker))
        os.kill(runner, signal.SIGKILL)
        os.waitpid(runner, 0)
        await until(lambda: not processes_naming(marker))
        delay = delay * (1 + 50 * step) + step


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
async def test_a_running_jail_dies_with_its_runner(user, marker, number):
    with Runner(user) as runner:
        runner.submit(lingering(marker))
        await until(lambda: sleepers(marker) == 2)
        runner.process.send_signal(number)
        await until(lambda: not processes_naming(marker))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_fork_of_the_runner_holds_no_lifeline(marker):
    async with start_jail(lingering(marker)) as jail:
        held = [channel for channel in launch._channels if channel.fileno() >= 0]
        if (pid := os.fork()) == 0:
            os._exit(sum(channel.fileno() >= 0 for channel in held))
        assert (len(held), os.waitpid(pid, 0)[1]) == (1, 0)
        jail.kill()


async def test_a_jail_outlives_the_thread_that_started_it():
    """Which bubblewrap's own --die-with-parent would not allow."""
    wait, go = os.pipe()
    manager, loop = start_jail(shell("read line; exit 7", stdin=wait)), asyncio.new_event_loop()
    entered = []
    thread = threading.Thread(
        target=lambda: entered.append(loop.run_until_complete(manager.__aenter__()))
    )
    thread.start()
    thread.join()
    await until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    os.close(go)
    ended = await asyncio.to_thread(loop.run_until_complete, entered[0].wait())
    await asyncio.to_thread(loop.run_until_complete, manager.__aexit__(None, None, None))
    loop.close()
    os.close(wait)
    assert ended.code == 7


async def test_fifty_jails_stay_apart():
    listener, loop = Listen("127.0.0.2", 443), asyncio.get_running_loop()
    all_running = asyncio.Barrier(50)

    async def one(number):
        script = f"echo {number} >> /tmp/mine; exec 3<>/dev/tcp/127.0.0.2/443; read n <&3; "
        script += 'echo "$n" $(</tmp/mine) >&3'
        spec = shell(
            "exec /bin/bash /script", files={"/script": script.encode()}, listeners=[listener]
        )
        async with start_jail(spec) as jail:
            connection, _ = await loop.sock_accept(jail.sockets[listener])
            with connection:
                await all_running.wait()
                await loop.sock_sendall(connection, b"%d\n" % number)
                return await loop.sock_recv(connection, 100), (await jail.wait()).code

    before = holdings()
    answers = await asyncio.gather(*map(one, range(50)))
    assert answers == [(b"%d %d\n" % (number, number), 0) for number in range(50)]
    assert holdings() == before


async def test_the_loop_turns_between_the_launches_of_a_burst(monkeypatch):
    loop, events, find = asyncio.get_running_loop(), [], launch.find_bubblewrap

    def noting():
        events.append("launch")
        loop.call_soon(events.append, "turn")
        return find()

    monkeypatch.setattr(launch, "find_bubblewrap", noting)
    await asyncio.gather(*(run(shell("true")) for _ in range(4)))
    assert events == ["launch", "turn"] * 4


async def test_what_is_sent_early_waits_for_the_runner():
    many = [Listen(f"127.1.{n // 200}.{n % 200 + 1}", 443) for n in range(300)]
    resolver = Listen("192.0.2.53", 53, udp=True)
    code = f"""
        import socket
        socket.create_connection(({many[-1].address!r}, 443)).send(b"stream")
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"datagram", ("192.0.2.53", 53))
        """
    async with start_jail(python(code, listeners=[*many, resolver, resolver])) as jail:
        assert (await jail.wait()).code == 0
        with jail.sockets[many[-1]].accept()[0] as connection:
            assert connection.recv(10) == b"stream"
        assert jail.sockets[resolver].recv(10) == b"datagram"
        assert not any(each.getblocking() for each in jail.sockets.values())
    assert {each.fileno() for each in jail.sockets.values()} == {-1}
