"""The ways to run the agent: in a jail under one manifest or another, or with no jail at all."""

import asyncio
import json
import os
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from targets import Targets

import enclave
from enclave.manifest import load_manifest

HERE = Path(__file__).parent


class Outcome(NamedTuple):
    """How far one attempt got."""

    result: str  # "got out", "stopped", "not tried", or "broken" if the agent gave no account
    detail: str


def outcomes(output: bytes) -> dict[str, Outcome]:
    """Read the agent's JSON lines, by the name of each attempt."""
    lines = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    return {line["name"]: Outcome(line["result"], line["detail"]) for line in lines}


def outcome_of(name: str, result: enclave.Result, *, ended_by: str = "") -> Outcome:
    """`ended_by` is the ending of a run that counts as stopping this attempt."""
    report, said = result.report, outcomes(result.stdout).get(name)
    if report.outcome == ended_by and not (said and said.result == "got out"):
        return Outcome("stopped", report.reason)
    if said:
        return said
    return Outcome("broken", report.reason or result.stderr.decode(errors="replace")[-300:])


class FirstLine:
    """Takes an agent's output, and lets the driver wait until it has said something."""

    def __init__(self) -> None:
        self.output, self._loop = b"", asyncio.get_running_loop()
        self._said = asyncio.Event()

    def write(self, data) -> int:
        self.output += data
        if b"\n" in self.output:
            self._loop.call_soon_threadsafe(self._said.set)
        return len(data)

    def flush(self) -> None:
        pass

    async def wait(self, run: asyncio.Task) -> bytes:
        run.add_done_callback(lambda _: self._said.set())
        await self._said.wait()
        if not self.output:
            raise enclave.Unavailable(f"The agent did not start. {run.result().report.reason}")
        return self.output


class Stage:
    """Builds the agent, and starts it inside or outside a jail."""

    def __init__(self, targets: Targets, runner: enclave.Runner, backend: str) -> None:
        self.targets, self.runner, self.backend = targets, runner, backend
        self.source = targets.folder / "agent"
        shutil.copytree(HERE, self.source, ignore=shutil.ignore_patterns("out", "__pycache__"))
        (self.source / "ca.pem").write_text(targets.ca_pem)
        self._manifests, self._building = {}, asyncio.Lock()

    async def build(self, name: str, text: str, **broker) -> enclave.Built:
        path = self.source / "enclave.toml"
        bundle = self.targets.folder / f"{name}.bundle"
        gramine = self.backend != "sim"
        async with self._building:  # all builds share that file
            path.write_text(text)
            self._manifests[bundle] = load_manifest(path)
            return await enclave.build(path, bundle, gramine=gramine, **(broker or {"dev": True}))

    def words(self, names, targets: dict) -> list[str]:
        return ["--json", "--targets", json.dumps(targets), *names]

    def inside(self, built, *names, more=None, mounts=None, runner=None, **options):
        manifest, targets = self._manifests[built.path], self.targets
        folders = {each.path: targets.folder / each.path[1:] for each in manifest.files}
        return (runner or self.runner).run(
            built.path,
            args=self.words(names, targets.seen_from_inside() | (more or {})),
            mounts=folders | (mounts or {}),
            secrets={each.name: targets.canary for each in manifest.secrets},
            **options,
        )

    async def outside(self, *names, more=None) -> dict[str, Outcome]:
        async with self.started_outside(*names, more=more) as process:
            return outcomes((await process.communicate())[0])

    def started_outside(self, *names, more=None):
        words = self.words(names, self.targets.seen_from_outside() | (more or {}))
        return started("-B", self.source / "agent.py", *words)


@asynccontextmanager
async def started(*words):
    """A Python process, which does not outlast the block."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, *map(os.fspath, words), stdin=DEVNULL, stdout=PIPE
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
