"""Serves a guest that holds its own TLS key: binds its listeners, and records its refusals."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from enclave.base.tasks import Tasks
from enclave.contract import service
from enclave.guest.service.streams import readable
from enclave.jail.address_plan import NetworkPlan
from enclave.jail.spec import Exit, Listen
from enclave.services import Plan, Run, RunService
from enclave.services.ingress.refusals import MAX_NOTICE_BYTES, read_notice

NOTICES_PER_TURN = 100
_PAUSE_SECONDS = 0.1
_NOTICES = Listen(*service.NOTICES_ADDRESS, udp=True)


class NoticeService(RunService):
    """Passes each notice to the run's recorder, at a bounded rate."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.listeners = [_NOTICES]
        # Under Gramine these sockets would be the host's, and in a VM the runner answers there.
        if not (plan.launch.library_os or plan.site.held_key):
            routes = NetworkPlan(plan.bundle.config.network).routes
            self.listeners += [Listen(*address, inherited=True) for address in routes]

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        self._run, tasks = run, Tasks()
        tasks.start(self._listen())
        try:
            yield
        finally:
            await tasks.cancel()

    async def conclude(self, ended: Exit) -> None:
        self._read()

    async def _listen(self) -> None:
        while await readable(self._run.jail.sockets[_NOTICES]):
            self._read()
            await asyncio.sleep(_PAUSE_SECONDS)  # the kernel drops what a flood sends meanwhile

    def _read(self) -> None:
        notices = self._run.jail.sockets[_NOTICES]
        with suppress(OSError):  # there are no more
            for _ in range(NOTICES_PER_TURN):
                if event := read_notice(self.plan.bundle.config, notices.recv(MAX_NOTICE_BYTES)):
                    self._run.recorder.record(event)
