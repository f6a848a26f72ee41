"""An owner, and a host that the test plays, around a real broker and guest."""

import asyncio
import json
import shutil

import enclave
from attest.wire.kbs import ANY_LEASE
from enclave.owner.checkpoints import chosen, key_of, unseal_checkpoint
from tests.agents import probe
from tests.enclave.run.scene import Watched
from tests.enclave.services.sealed.support import new_owner

FILES = [{"path": path, "mode": "write", "sealed": True} for path in ("/state", "/notes")]
IMPORTS = """
import os, sqlite3, subprocess, sys, time
from pathlib import Path
from enclave_agent import Refused, Unavailable, checkpoint
os.chdir('/state')
"""


def publish(deployment, manifest, backend):
    """Build and allow a probe. Return the host's copy of its bundle, and its measurement."""
    name, for_gramine = f"{manifest.parent.name}.bundle", backend != "sim"
    words = ["-o", name, "--broker", deployment.broker / "identity.json"]
    deployment.as_owner("build", manifest, *words, *["--gramine"] * for_gramine)
    words = ["--json", *["--waive=console,host_args"] * for_gramine]
    allowed = json.loads(deployment.as_owner("broker", "allow", name, *words))
    return deployment.ship(name), allowed["measurement"]


class Stage:
    def __init__(self, scene, bundle, measurement, folder, backend):
        self.measurement = measurement
        self.scene, self.broker, self.bundle, self.folder = scene, scene.broker, bundle, folder
        self.owner, self.out, self.backend = new_owner(), folder / "out", backend
        self.outputs = {path: [self.owner.recipient] for path in ("/state", "/notes")}

    async def order(self, **terms):
        made = self.broker.create_order(
            "probe", measurements=[self.measurement], outputs=self.outputs, max_starts=99, **terms
        )
        return (await made).id

    async def job(self, after=None):
        made = await self.broker.create_job(
            "probe", measurement=self.measurement, outputs=self.outputs
        )
        if after:
            head = (await self.broker.state(after)).head
            await self.broker.continue_state(made.id, after, head.name, key_of(head, self.owner))
        return made.id

    async def run(self, job, code, out=None, **options):
        [code] = probe(code)
        mounts = dict.fromkeys(self.outputs, out or self.out)
        async with enclave.Runner(brokers=[self.scene.url], backend=self.backend) as runner:
            return await runner.run(
                self.bundle,
                args=[IMPORTS + code],
                mounts=mounts,
                job=job,
                replaces=[ANY_LEASE],
                **options,
            )

    async def output(self, job, code):
        result = await self.run(job, code)
        assert (result.report.outcome, result.report.exit_code) == ("exited", 0), result
        return result.stdout.decode()

    async def start(self, job, code, **options):
        """Return a run's task once its agent has printed a line."""
        output = Watched()
        task = asyncio.create_task(self.run(job, code, stdout=output, **options))
        waiting = asyncio.create_task(output.written.wait())
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        assert output.seen, task.result()
        task.output = output
        return task

    async def killed(self, job, code):
        """Run `code`, and then kill the whole enclave. Return what it had printed."""
        [code] = probe(code)
        task = await self.start(job, f"{code}\nprint(flush=True)\ntime.sleep(600)")
        task.cancel()
        await asyncio.wait([task])
        return task.output.seen.decode()

    async def opened(self, job, number=None, path="/state"):
        state, folder = await self.broker.state(job), self.folder / "opened"
        shutil.rmtree(folder, ignore_errors=True)
        unseal_checkpoint(self.out, state.id, chosen(state, number), self.owner, folder, path)
        return folder

    async def restore(self, job, number=None):
        head = chosen(await self.broker.state(job), number)
        await self.broker.restore_state(job, head.name, key_of(head, self.owner))

    def files(self, job):
        """The size of each root and pack on the host."""
        return {path: path.stat().st_size for path in self.out.glob(f"{job}.state/*-*")}
