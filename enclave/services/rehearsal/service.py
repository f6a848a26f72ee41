"""Traces one run's agent, and adds to the report where Gramine would differ."""

import asyncio
import errno
import os
import resource
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from attest.errors import BadInput, Unavailable
from enclave.base.accepting import next_connection
from enclave.base.tasks import Tasks
from enclave.contract import layout
from enclave.events.report import Difference, Ending, Report, one_line
from enclave.guest.shim.differences import DIFFERENCES
from enclave.jail.running import Jail
from enclave.jail.sampling import children_on_host
from enclave.jail.spec import Exit, Listen
from enclave.services import Plan, Run, RunService

if TYPE_CHECKING:
    from enclave.config import BundleConfig
    from enclave.services.rehearsal.tracing import Tracer

# The rows that a rehearsal brings about itself. It announces every other, new ones included.
ENFORCED = {
    *(name for name, row in DIFFERENCES.items() if row.system_calls),
    *("host_link", "shared_socket", "shared_offset", "passed_descriptor", "unix_datagram"),
    *("mapped_file", "lost_mapping", "inherited_mapping", "static_program", "descriptors"),
    *("full", "optional_calls", "descriptor_limit", "enclave_size", "interfaces"),
    *("forked_mapping", "raw_sockets", "udp"),
}
MAX_CALLS = 16  # listed for each row
_POLL_SECONDS = 0.005


class Rehearsal(RunService):
    """For an agent that is not known to be meant for Gramine, it only says what would fail."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._enforces = plan.bundle.config.is_for_gramine
        self._lock = threading.Lock()
        self._met: dict[str, dict[str, bool]] = {}  # by row: each call, and whether it fails
        self._fault: Ending | None = None
        self._unfit = ""  # why its limits leave no room for enclaves
        self._early: asyncio.Task[None] | None = None
        if plan.bundle.config.agent.preload:
            self.listeners = (Listen(*layout.REHEARSAL_ADDRESS),)

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        self._run, tasks = run, Tasks()
        if self.listeners:
            self._early = tasks.start(self._follow_preload(run))
        try:
            yield
        finally:
            await tasks.cancel()

    async def prepare(self, job: str | None) -> None:
        await (self._early or self._follow(self._run.jail, self.plan.bundle.config))

    async def _follow_preload(self, run: Run) -> None:
        """The agent's process imports before its order comes, but not before this hangs up."""
        listener = run.jail.sockets[self.listeners[0]]
        calling = asyncio.create_task(next_connection(listener))
        ending = asyncio.create_task(run.jail.wait())
        try:
            await asyncio.wait([calling, ending], return_when=asyncio.FIRST_COMPLETED)
            if calling.done():
                with calling.result():
                    await self._follow(run.jail, self.plan.bundle.config)
        finally:
            calling.cancel()
            ending.cancel()

    async def prepare_room(self, jail: Jail, config: "BundleConfig") -> None:
        if self._enforces:
            await self._follow(jail, config)

    async def _follow(self, jail: Jail, config: "BundleConfig") -> None:
        """Follow the child of this jail's guest, which has yet to be started, until it ends."""
        attached: Future[None] = Future()
        attached.set_running_or_notify_cancel()
        threading.Thread(target=self._trace, args=(jail, config, attached), daemon=True).start()
        try:
            await asyncio.wrap_future(attached)
        except (ProcessLookupError, ChildProcessError):
            pass  # the guest has died, and the report says why
        except BadInput as problem:  # a rehearsal would not have been launched
            self._unfit = str(problem)
        except OSError as error:
            if self._enforces:
                raise Unavailable(
                    f"Rehearsing for Gramine needs ptrace, which failed: {error.strerror}.",
                    "Allow ptrace (kernel.yama.ptrace_scope of 0 or 1), and do not run under a "
                    'debugger. With `backend = "sim"` under [agent], nothing is rehearsed.',
                ) from None

    def _trace(self, jail: Jail, config: "BundleConfig", attached: Future[None]) -> None:
        try:
            tracer = self._attach(jail, config)
        except Exception as error:  # noqa: BLE001 (`_follow` raises it)
            return attached.set_exception(error)
        attached.set_result(None)
        try:
            return tracer.run()
        except Exception as error:  # noqa: BLE001 (the kernel now kills all that was traced)
            reason = f"The rehearsal for Gramine failed with {type(error).__name__}: {error}."
            self._fault = Ending("incomplete", "rehearsal-failed", one_line(reason))

    def _attach(self, jail: Jail, config: "BundleConfig") -> "Tracer":
        from enclave.backends.sim.rehearsal import capacity_of  # these wait until the guest boots
        from enclave.services.rehearsal import calls, folders, judge, tracing

        capacity = capacity_of(config)
        code, names = calls.compile_filter(calls.ALL if self._enforces else calls.RARE)
        while not (children := children_on_host(jail.pid)):
            if jail.is_dying:
                raise ProcessLookupError
            time.sleep(_POLL_SECONDS)
        agent = children[0]
        if self._enforces:
            most = min(capacity.descriptors, resource.prlimit(agent, resource.RLIMIT_NOFILE)[0])
            resource.prlimit(agent, resource.RLIMIT_NOFILE, (most, most))
        observer = judge.Judge(
            agent, names, folders.Folders(config), capacity, self._note, enforces=self._enforces
        )
        return tracing.Tracer(agent, code, observer)

    def _note(self, row: str, call: str, program: str, fails: bool) -> None:
        # The agent chooses the name of any other program, and could put a secret there.
        if program.startswith("/") and os.path.isfile(f"{self.plan.bundle.root}{program}"):
            call = one_line(f"{call} of {program}" if call == "execve" else f"{call} in {program}")
        with self._lock:
            calls = self._met.setdefault(row, {})
            if call in calls or len(calls) < MAX_CALLS:
                calls[call] = fails or calls.get(call, False)

    def account(self, report: Report, ended: Exit) -> Report:
        with self._lock:
            found = tuple(self._differences())
        report = replace(report, differences=found, rehearsed=self._enforces)
        lost = [
            each.message
            for each in found
            if each.how == "refused" and DIFFERENCES[each.name].error == errno.EIO
        ]
        if lost:  # as under Gramine, because few programs check for that error
            report = report.with_loss(Ending("incomplete", "closing-failed", " ".join(lost)))
        return report.with_loss(self._fault)

    def _differences(self) -> Iterator[Difference]:
        if self._unfit:
            yield Difference("limits", "would-fail", self._unfit, ("[limits]",))
        for name, row in DIFFERENCES.items():
            calls = self._met.get(name, {})
            found = partial(Difference, name, message=row.message, calls=tuple(calls))
            if any(calls.values()):
                yield found("refused" if self._enforces else "would-fail")
            elif self._enforces and (calls or name not in ENFORCED):
                yield found("met" if calls else "unchecked")
