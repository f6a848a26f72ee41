"""Three replicas under load, with real agents running, while things break."""

import asyncio
import itertools
import random
import signal
from contextlib import AsyncExitStack

import msgspec
import pytest

import enclave
from attest.broker import open_broker
from attest.broker.remote import remote_admin
from attest.errors import Unavailable
from attest.policy import parse_policy
from enclave.host.simulation import simulation_kit
from sim.sgx.platform import Platform
from tests.agents import write_agent
from tests.attest.broker.harness import AGENT, VALUE, Guest, HttpError, Machine, grant
from tests.attest.broker.replicas.support import replica, status_of, supplied, verified_records
from tests.deployment import Deployment
from tests.enclave.run.scene import Watched
from tests.postgres import Cluster

pytestmark = pytest.mark.slow

AGENTS = 3
# Only a renewal can bring it a new word, so it ends well only if its lease has come through.
FOLLOWER = """
import time
last = None
while last != "stop":
    if (word := open("/run/secrets/word").read()) != last:
        print((last := word).upper(), flush=True)  # the runner masks a secret as it is
    time.sleep(0.05)
"""


class Load:
    """Releases and admin writes at random replicas, with a note of each that was acknowledged."""

    def __init__(self, replicas, credential, machine):
        self._replicas, self._credential, self._machine = replicas, credential, machine
        self.released, self.written, self.failed = [], [], 0
        self._names, self._chance = itertools.count(), random.Random(8)

    async def release(self):
        guest = Guest(None, self._credential.identity, self._machine)
        for step in (
            guest.challenge,
            lambda: guest.submit(guest.evidence(tpm=False)),
            guest.secret,
        ):
            guest.address = self._chance.choice(self._replicas).address
            outcome = await step()
        assert outcome == VALUE
        self.released.append(guest.lease["id"])

    async def write(self):
        admin = remote_admin(self._chance.choice(self._replicas).admin_url, self._credential)
        await admin.set_secret("load", name := f"s{next(self._names)}", name.encode())
        self.written.append(name)

    async def repeat(self, work):
        while True:
            try:
                async with asyncio.timeout(3):
                    await work()
            except (OSError, EOFError, Unavailable, HttpError) as error:  # and never a refusal
                if isinstance(error, HttpError) and error.status != 503:
                    raise
                self.failed += 1
                await asyncio.sleep(0.02)


@pytest.mark.timeout(600)
async def test_agents_writes_and_records_outlast_a_killed_replica_and_a_database_crash(
    tmp_path, monkeypatch, capfd
):
    async with AsyncExitStack() as stack:
        cluster, enter = stack.enter_context(Cluster()), stack.enter_async_context
        deployment = Deployment(tmp_path, any_store=False)
        secrets = [{"name": "word", "file": "/run/secrets/word"}]
        manifest = write_agent(deployment.owner / "agent", FOLLOWER, secrets=secrets)
        bundle = deployment.publish(manifest, "follower.bundle")
        owner = await enter(open_broker(cluster.adopt(deployment.broker)))
        [granted] = parse_policy(await owner.policy()).grants
        await owner.allow(msgspec.structs.replace(granted, renew=2.0, lifetime=60.0))
        await owner.allow(grant(tpm=False))
        await owner.set_secret(AGENT, "key", VALUE)
        await owner.set_secret("probe", "word", b"begin")
        replicas = [await enter(replica(supplied(deployment.broker))) for _ in range(3)]
        deployment.enrol(replicas[0].url)

        monkeypatch.setenv("ENCLAVE_HOME", str(deployment.host_env["ENCLAVE_HOME"]))
        runner = await enter(enclave.Runner(brokers=[each.url for each in replicas]))
        outputs = [Watched() for _ in range(AGENTS)]
        runs = [asyncio.create_task(runner.run(bundle, stdout=output)) for output in outputs]
        platform = Platform.from_json(simulation_kit(deployment.broker)["platform"])
        load = Load(replicas, await owner.add_credential("load"), Machine(*[None] * 3, platform))
        workers = []

        @stack.push_async_callback
        async def stop_work():
            for task in runs + workers:
                task.cancel()
            await asyncio.wait(runs + workers)

        async def wait_for(condition):
            async with asyncio.timeout(120):
                while not condition():
                    assert not (ended := [t.result() for t in runs + workers if t.done()]), ended
                    await asyncio.sleep(0.05)

        async def all_carry_on(word):
            released, written = len(load.released) + 10, len(load.written) + 10
            await owner.set_secret("probe", "word", word)
            await wait_for(lambda: all(word.upper() in output.seen for output in outputs))
            await wait_for(lambda: len(load.released) > released and len(load.written) > written)

        await wait_for(lambda: all(output.seen for output in outputs))
        workers += [asyncio.create_task(load.repeat(w)) for w in [load.release, load.write] * 4]
        await all_carry_on(b"loaded")

        replicas[0].kill()
        await all_carry_on(b"killed")

        cluster.crash()
        for path, status in (("/healthz", 503), ("/livez", 200)):
            assert await status_of(replicas[1].address, owner.identity, path) == status
        await asyncio.sleep(4)  # two renewals' worth
        await asyncio.to_thread(cluster.start)
        await all_carry_on(b"recovered")

        replicas[1].send_signal(signal.SIGSTOP)  # its port still accepts
        frozen = replicas.pop(1)
        await all_carry_on(b"frozen")
        frozen.send_signal(signal.SIGCONT)
        replicas.append(frozen)

        replicas[1].terminate()
        assert await replicas[1].wait() == 0
        await all_carry_on(b"drained")

        await owner.set_secret("probe", "word", b"stop")
        assert [(await run).exit_code for run in runs] == [0] * AGENTS
        await stop_work()
        records = await verified_records(owner)
        for name in load.written:
            assert (await owner.secret_source.read("load", name, None)).value == name.encode()
        assert "automatic recovery" in cluster.log

    assert load.failed
    assert cluster.password not in "".join(capfd.readouterr())
    releases = [each for each in records if each["action"] == "release" and "refusal" not in each]
    assert set(load.released) <= {each["details"]["lease"] for each in releases}
    words = [each["details"] for each in releases if each["actor"] == "agent:probe"]
    recorded = {(each["lease"], each["secrets"]["word"]) for each in words}
    assert len(recorded) == sum(len(output.seen.split()) for output in outputs) == AGENTS * 7
    assert len({lease for lease, _ in recorded}) == AGENTS
