"""A service: published ports that outlast its builds, and the roll-out of the next build.

The new build attests while the old one serves. If it gets a lease, both run until it listens, and
then the old one drains. If the order has no lease to spare, the new build stands by while the old
one drains, checkpoints and closes, and callers wait in the ports' backlog. Should it then fail to
start, the old build is started again. Where the old build had another runner, as in another pod,
that takes the copy which `fall_back` names.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from attest.errors import BadInput, Problem, Refused
from enclave.base.tasks import Tasks
from enclave.bundle.stage import StagedBundle, stage
from enclave.control.registry import StartingRun
from enclave.events.report import BY_OPERATOR, Report, Result
from enclave.run.paths import check_beside_bundle
from enclave.run.request import Request, RunOptions
from enclave.run.runner import Runner
from enclave.run.serving import fall_back as kept
from enclave.run.serving.build import Build
from enclave.run.serving.health import Health, answering_probes
from enclave.run.serving.leases import LeaseFiles
from enclave.run.serving.limits import require_lasting
from enclave.services.ingress.ports import listen_at, open_ports

if TYPE_CHECKING:
    from enclave.control.live import LiveRun


class Service:
    """`await Service(runner, order=ID, publish=[...]).run(bundle)`, with `Runner.run`'s options.

    With `take_over`, the first run stands by until it may end one of the order's leases.
    `health` is the ADDRESS:PORT for probes. `fall_back` is the file in which to keep the last build
    that served. `on_replaced` gets the report of each run that is not the last.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        order: str | None = None,
        take_over: bool = False,
        health: str | None = None,
        fall_back: Path | None = None,
        mounts: Mapping[str, Path] | None = None,
        on_replaced: Callable[[Report], object] = lambda _: None,
        on_warning: Callable[[str], object] = lambda _: None,
        **options: Unpack[RunOptions],
    ) -> None:
        if order is None and (take_over or fall_back or options.get("standby")):
            cause = "--standby, --take-over and --fall-back go with a standing order."
            raise BadInput(cause, "Add --order ID.")
        if order is not None:
            if options.get("job") is not None:
                raise BadInput("A run has a job or a standing order, not both.")
            options["job"] = order
        if take_over:  # another host's run must first miss a renewal
            options["standby"] = True
        self._runner, self._options, self._mounts = runner, options, mounts or {}
        self._order, self._take_over = Request(job=order).job_id, take_over
        self._health, self._on_replaced = health, on_replaced
        self._fall_back, self._warn, self._keeping = fall_back, on_warning, asyncio.Lock()
        self._stop = options.get("stop") or asyncio.Event()
        self._leases: LeaseFiles | None = None
        self._builds: list[Build] = []  # that may be running, the one that serves first
        self._replacing = asyncio.Lock()
        self._ports, self._staged = ExitStack(), ExitStack()

    async def run(self, bundle: Path, starting: StartingRun | None = None) -> Result:
        """Serve until the current build ends, and return its result."""
        async with AsyncExitStack() as held:
            held.callback(lambda: self._staged.close())  # a roll-out swaps it for another
            held.push(self._ports)
            if self._health:
                listener = held.enter_context(listen_at(self._health, f"--health {self._health!r}"))
                await held.enter_async_context(answering_probes(listener, self.health))
            staged = await _stage(bundle, self._staged)
            self._prepare(staged)
            tasks = Tasks()
            held.push_async_callback(tasks.cancel)
            held.push_async_callback(self._cancel_builds)
            first = self._start(staged, self._options, starting, self._take_over)
            tasks.start(self._stop_when_asked())
            if self._fall_back:
                await self._fall_back_if_it_fails(first, self._fall_back)
            while True:
                await asyncio.wait([self._builds[0].task])
                async with self._replacing:
                    if self._builds[0].task.done():
                        return self._builds[0].task.result()

    def health(self) -> Health:
        """How it stands. It is serving during a handover too, since callers only wait."""
        if self._stop.is_set():
            return "stopping"
        if self._replacing.locked() or (self._builds and self._builds[0].ready.is_set()):
            return "serving"
        return (
            "standing by" if self._builds and self._builds[0].standing_by.is_set() else "starting"
        )

    async def replace(self, bundle: Path, seconds: float) -> "LiveRun":
        """Roll a new build out, giving it `seconds` to attest and as many to start."""
        if self.health() != "serving" or self._replacing.locked():
            cause = "The service is starting, stopping or being replaced."
            raise Refused("not-serving", cause, "Try again once `enclave ps` shows one run of it.")
        async with self._replacing:
            with ExitStack() as unused:
                staged = await _stage(bundle, unused)
                self._require_replaceable(staged)
                new = await self._roll_out(staged, seconds)
                # The old build's copy was kept in case it had to start again.
                old, self._staged = self._staged, unused.pop_all()
                unused.push(old)
            trouble = await self._retire(self._builds[0], is_served=True)
            await self._keep(staged)
            if trouble:
                raise Refused("bad-handover", f"The new build serves, but the old one {trouble}")
        assert new.live  # noqa: S101 (it is ready)
        return new.live

    async def _roll_out(self, staged: StagedBundle, seconds: float) -> Build:
        """Return the new build once it serves, or else raise why it does not."""
        old, later = self._builds[0], self._options | RunOptions(stdin=b"", standby=True)
        new = self._start(staged, later)
        has_attested = await new.reaches(new.ready, new.standing_by, seconds=seconds)
        hands_over = has_attested and not new.ready.is_set()
        if hands_over:
            old.stop()
            await asyncio.wait([old.task])
        if has_attested and await new.reaches(new.ready, seconds=seconds):
            return new
        is_late = not new.task.done()
        trouble = await self._retire(new, is_served=False)
        cause = f"The new build {f'was not ready within {seconds:g} s.' if is_late else trouble}"
        if hands_over and not (self._stop.is_set() or _was_killed(new)):
            again = self._start(old.bundle, later)
            await self._retire(old, is_served=True)
            await again.reaches(again.ready, seconds=seconds)
        serves = self._builds[0].ready.is_set() and not self._builds[0].task.done()
        state = "has started again" if hands_over else "still serves"
        raise Refused("not-replaced", cause, f"The old one {state if serves else 'is down too'}.")

    async def _fall_back_if_it_fails(self, first: Build, copy: Path) -> None:
        """A build that the broker refuses has stopped no other, and so is not stood in for."""
        await first.reaches(first.admitted, seconds=None)
        await first.reaches(first.ready, seconds=kept.START_SECONDS)
        if first.admitted.is_set() and not first.ready.is_set():
            earlier = await self._earlier_build(first, copy)
            is_ended = self._stop.is_set() or (first.task.done() and _was_killed(first))
            if earlier and not (is_ended or first.ready.is_set()):
                async with self._replacing:
                    trouble = await self._retire(first, is_served=False)
                    self._warn(
                        f"This build never listened, so {copy} takes its place. It {trouble}"
                    )
                    again = self._start(earlier, self._options | RunOptions(stdin=b""))
                    await again.reaches(again.ready, seconds=kept.START_SECONDS)
                return
        if await first.reaches(first.ready, seconds=None):
            await self._keep(first.bundle)

    async def _earlier_build(self, first: Build, copy: Path) -> StagedBundle | None:
        if not await asyncio.to_thread(copy.exists):
            return None
        try:
            earlier = await _stage(copy, self._staged)
            self._require_replaceable(earlier)
        except Problem as problem:
            self._warn(f"Cannot fall back. {problem}")
            return None
        return None if earlier.digest == first.bundle.digest else earlier

    async def _keep(self, served: StagedBundle) -> None:
        if self._fall_back:
            try:
                async with self._keeping:
                    await asyncio.to_thread(kept.keep, served, self._fall_back)
            except (Problem, OSError) as problem:
                self._warn(f"This build is not kept to fall back on. {problem}")

    def _start(
        self,
        staged: StagedBundle,
        options: RunOptions,
        starting: StartingRun | None = None,
        take_over: bool = False,
    ) -> Build:
        listed = [starting]  # an entry serves one launch

        async def launch(given: RunOptions) -> Result:
            entry = listed.pop() if listed else None
            return await self._runner.run(staged, mounts=self._mounts, starting=entry, **given)

        self._builds.append(build := Build(staged, launch, options, self._leases, take_over))
        if self._stop.is_set():
            build.stop()
        return build

    async def _retire(self, build: Build, *, is_served: bool) -> str:
        """Stop a build. Return how it ended or, for one that served, only what went wrong."""
        build.stop()
        await asyncio.wait([build.task])
        self._builds.remove(build)
        try:
            report = build.task.result().report
        except (Problem, OSError) as problem:
            return f"could not be launched. {problem}"
        self._on_replaced(report)
        if report.outcome not in ("exited", "interrupted"):
            return f"ended as {report.outcome}. {Problem(report.reason, report.remedy)}"
        return "" if is_served else f"exited with status {report.exit_code}."

    def _prepare(self, staged: StagedBundle) -> None:
        """Take the ports, and set the options that every build's run shares."""
        options, config = self._options, staged.config
        Request(**options).check(config)
        self._check(staged)
        ports = [each.port for each in config.listen]
        options["publish"] = published = open_ports(options.get("publish", ()), self._ports, ports)
        if published and (tell := options.pop("on_published", None)):
            tell(published)
        on_launch = options.get("on_launch")

        def offer_replacement(live: "LiveRun") -> None:
            live.replace = self.replace
            if on_launch:
                on_launch(live)

        options["on_launch"] = offer_replacement
        if self._order:
            # Beside the state if there is any, because that outlives a container.
            written = [each.path for each in config.sealed if each.mode == "write"]
            folder = self._mounts.get(min(written, default=""), self._runner.home / "orders")
            self._leases = LeaseFiles(folder, self._order)

    def _check(self, staged: StagedBundle) -> None:
        if self._fall_back:  # or else the agent could choose its next run's rules and limits
            check_beside_bundle(staged.source, self._mounts, {"--fall-back": self._fall_back})
        if self._order:
            require_lasting(staged.config)

    def _require_replaceable(self, new: StagedBundle) -> None:
        self._check(new)
        old = self._builds[0].bundle.config
        if new.config.agent.name != old.agent.name:
            raise BadInput(f"That bundle is {new.config.agent.name}, not {old.agent.name}.")
        writes = any(each.mode == "write" for each in (*old.files, *new.config.files))
        if not self._order and (writes or self._options.get("job") is not None):
            raise BadInput(
                "A run that has a job or a `write` folder is replaced only under a standing order.",
                "The owner makes one with `enclave broker order create`. Run with --order ID.",
            )

    async def _stop_when_asked(self) -> None:
        await self._stop.wait()
        for build in self._builds:
            build.stop()
        self._ports.close()  # each run has copies, which it closes as it stops accepting

    async def _cancel_builds(self) -> None:
        self._stop.set()  # so that a roll-out under way starts nothing more
        await Tasks(build.task for build in self._builds).cancel()


async def _stage(bundle: Path, held: ExitStack) -> StagedBundle:
    staged = await asyncio.to_thread((staging := stage(bundle)).__enter__)
    held.push(staging)
    return staged


def _was_killed(build: Build) -> bool:
    return not build.task.exception() and build.task.result().report.code == BY_OPERATOR.code
