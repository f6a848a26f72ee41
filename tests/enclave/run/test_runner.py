"""The async API: many runs at once, pools, and what a caller can get wrong."""

import asyncio
import os
import signal

import pytest
import pytest_asyncio

import enclave
from tests.agents import probe, write_agent
from tests.enclave.run.processes import descendants

pytestmark = pytest.mark.asyncio(loop_scope="module")
KEY = {"key": "a value"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    manifest = write_agent(folder / "agent", secrets=[{"name": "key", "env": "KEY"}])
    return (await enclave.build(manifest, folder / "probe.bundle", dev=True)).path


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runner(bundle):
    async with enclave.Runner(dev=True) as runner:
        yield runner


def guests():
    """Each guest's supervisor, whose child becomes the agent."""
    found = descendants(os.getpid())
    booted = {pid for pid, words in found.items() if b"boot.py" in words}
    return {pid for pid in booted if descendants(pid)}


@pytest.mark.slow
async def test_fifty_runs_at_once_stay_apart(runner, bundle):
    everyone, arrived = asyncio.Event(), []

    class Arrival:
        loop = asyncio.get_running_loop()
        seen = b""

        def write(self, data):
            if not self.seen:
                arrived.append(self)
            self.seen += data
            if len(arrived) == 50:
                self.loop.call_soon_threadsafe(everyone.set)
            return len(data)

        def flush(self):
            pass

    # Each takes the same port and file names, and looks around once all fifty are running.
    code = """
        import os, signal, socket
        def look(*_):
            own = ('1', str(os.getppid()), str(os.getpid()))
            others = [pid for pid in os.listdir('/proc') if pid.isdigit() and pid not in own]
            print(os.environ['KEY'].upper(), os.listdir('/tmp'), os.listdir('/dev/shm'), others)
            os._exit(0)
        signal.signal(signal.SIGTERM, look)
        server = socket.create_server(('127.0.0.1', 8000))
        for folder in '/tmp', '/dev/shm':
            open(f'{folder}/{sys.argv[1]}', 'x')
        print('up')
        server.accept()
    """
    outputs = [Arrival() for _ in range(50)]
    results = await asyncio.gather(
        *(
            runner.run(
                bundle,
                args=[*probe(code), str(number)],
                secrets={"key": f"key-{number}"},
                stdout=output,
                stop=everyone,
            )
            for number, output in enumerate(outputs)
        )
    )
    assert [output.seen.decode() for output in outputs] == [
        f"up\nKEY-{number} ['{number}'] ['{number}'] []\n" for number in range(50)
    ]
    assert len({result.report.lease for result in results}) == 50


async def test_a_pooled_enclave_attests_only_once_asked_and_serves_once(full_pool):
    pool, steps = full_pool, []
    waiting = guests()
    assert len(waiting) == 2
    assert all(slot.instance.supervisor.lease.id is None for slot in pool._idle)

    code = "import os; print(os.listdir('/tmp'), os.environ['KEY']); open('/tmp/used', 'w')"
    results = [
        await pool.run(args=[code], secrets={"key": str(n)}, on_step=steps.append) for n in range(3)
    ]
    assert [result.stdout for result in results] == [b"[] 0\n", b"[] 1\n", b"[] 2\n"]
    assert [step.name for step in steps].count("verified") == 3
    await pool.ready()
    assert len(guests()) == 2
    assert not guests() & waiting


async def test_a_pool_passes_over_an_enclave_that_died_waiting(full_pool):
    pool = full_pool
    for pid in guests():
        os.kill(pid, signal.SIGKILL)
    for slot in pool._idle:
        await slot.instance.run.jail.wait()
    assert (await pool.run(args=["print(1)"], secrets=KEY)).stdout == b"1\n"


@pytest_asyncio.fixture(loop_scope="module")
async def full_pool(runner, bundle):
    async with runner.pool(bundle, size=2) as pool:
        await pool.ready()
        yield pool
    assert not guests()


async def test_a_pool_says_why_it_cannot_fill(runner, tmp_path):
    async with runner.pool(tmp_path / "absent.bundle", size=1) as pool:
        with pytest.raises(enclave.BadInput, match=r"absent\.bundle"):
            await pool.ready()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "'key' has no value"),
        ({"secrets": {"kye": "x"}}, "no secret named kye"),
        ({"secrets": {"key": "x" * 70_000}}, "larger than 65,536 bytes"),
        ({"secrets": KEY, "args": ["x" * 200_000]}, "arguments are longer"),
        ({"secrets": KEY, "mounts": {"/etc": "/etc"}}, "no read or write folder at /etc"),
    ],
)
async def test_a_mistake_is_named(runner, bundle, options, cause):
    with pytest.raises(enclave.BadInput, match=cause):
        await runner.run(bundle, **options)
    assert not guests()


async def test_the_control_endpoint_turns_junk_and_late_messages_away(runner, bundle):
    code = r"""
        import json, socket
        with socket.create_connection(('127.0.0.2', 7001)) as runner:
            for line in b'\xff{', b'{"kind": "ready"}', b'{"kind": "lease", "statement": "a.b.c"}':
                runner.sendall(line + b'\n')
                print(json.loads(runner.recv(9999))['error'][:30])
    """
    result = await runner.run(bundle, args=probe(code), secrets=KEY)
    assert result.stdout.decode().splitlines() == [
        "The runner cannot read that me",
        "A guest that is running does n",
        "The runner refuses this lease:",
    ]


# `typing` keeps the class, and so these globals. The guest imported it before the fork.
LEAVES_A_FILE_OPEN = """
import gc, os, typing
class Kept:
    def method(self): ...
typing.Optional[Kept]
file = open(os.dup(1), "w")
file.write(f"collects: {gc.isenabled()}")
"""


async def test_the_collector_runs_and_a_file_that_is_left_open_is_flushed(runner, bundle):
    result = await runner.run(bundle, args=probe(LEAVES_A_FILE_OPEN), secrets=KEY)
    assert result.stdout == b"collects: True"
