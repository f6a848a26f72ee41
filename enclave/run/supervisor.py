"""Answers one guest, and decides when its run must end."""

import asyncio
import time
from typing import Any

from attest.errors import Problem, Refused
from enclave.contract import messages
from enclave.events.events import one_line
from enclave.events.progress import State
from enclave.events.report import Ending, Outcome
from enclave.host.quotes import Evidence, Subject
from enclave.run.brokers import Brokers
from enclave.run.closure import Closure
from enclave.run.lease import LeaseWatch
from enclave.run.lifecycle import TRANSITIONS
from enclave.run.request import Request
from enclave.services import Run
from enclave.services.throttle import Throttle

QUOTES_PER_SECOND = 10
QUOTE_BURST = 10


class Supervisor:
    """Takes the guest's messages in the order that `TRANSITIONS` allows, and in no other."""

    def __init__(self, run: Run) -> None:
        self._plan, self._progress, self._masker = run.plan, run.progress, run.recorder.masker
        site, launch, identity = run.plan.site, run.plan.launch, run.plan.bundle.config.broker
        self._subject = Subject(launch.measurement)
        if signed := launch.enclave:
            self._subject = Subject(launch.measurement, signed.mrsigner, signed.product, signed.svn)
        self._brokers = Brokers(site.brokers, identity, site.proxy)
        self._throttle = Throttle(QUOTES_PER_SECOND, QUOTE_BURST)
        self._first_pcrs: list[str] = []
        self._order: asyncio.Future[messages.Order] = asyncio.get_running_loop().create_future()
        self.lease = LeaseWatch(identity, launch.measurement)
        self.closure = Closure(identity)
        self.started_at = 0.0

    def submit(self, request: Request, job: str | None) -> None:
        """Give the guest its order, as soon as it asks."""
        if request.on_step:
            self._progress.on_step = request.on_step
            for step in self._progress.steps:
                request.on_step(step)
        order = messages.Order(
            args=list(request.args),
            job=job,
            backend=self._plan.launch.backend,
            needs_closing=request.needs_closing,
            patience=self._plan.site.broker_wait,
        )
        self._order.set_result(order)

    async def answer(self, message: messages.Message[Any]) -> object:
        """The reply to a message, or None if it takes none. A refused one changes no state."""
        progress, state = self._progress, self._progress.state
        if type(message) not in TRANSITIONS[state]:
            raise Problem(f"A guest that is {state} does not send {message.kind!r}.")
        agent_runs = state is State.RUNNING  # from then on, the agent could be the sender
        match message:
            case messages.Ready():
                return await self._hand_out_order()
            case messages.StepDone():
                if not agent_runs:
                    progress.record(message.name, message.seconds)
                return None
            case messages.TpmQuote():
                return await self._tpm_quote(message.qualifying_data)
            case messages.TeeQuote():
                return await self._tee_quote(message.report_data)
        self._take_note(message, agent_runs)
        progress.state = TRANSITIONS[state][type(message)]
        return {}

    def _take_note(self, message: messages.Message[Any], agent_runs: bool) -> None:
        match message:
            case messages.Lease():
                self.lease.accept(message.statement)
            case messages.Fingerprints():
                self._masker.add(message, agent_runs=agent_runs)
            case messages.Starting():
                self.started_at = time.monotonic()
                self._progress.started.set()
            case messages.Closed():
                self.closure.accept(message.countersignature, self.lease.id)
            case messages.Unclosed():
                self.closure.note(message)
            case messages.Stopped():
                self._progress.end(_ending_of(message, agent_runs))

    async def watch_lease(self) -> None:
        """End the run once it has no current lease."""
        await self._progress.started.wait()
        self._progress.end(await self.lease.until_lost(self._investigate))

    async def fetch_receipt(self) -> None:
        if proof := self.closure.countersignature:
            self.closure.receipt = await self._brokers.fetch_receipt(proof)

    async def _hand_out_order(self) -> messages.Order:
        progress = self._progress
        progress.state = TRANSITIONS[progress.state][messages.Ready]
        progress.record("launched", time.monotonic() - progress.began)
        progress.booted.set()
        order = await self._order
        progress.state = State.ATTESTING
        return order

    async def _tpm_quote(self, qualifying_data: bytes) -> Evidence:
        if not (tpm := self._plan.tpm):
            raise Refused("no-tpm", "This run's manifest sets tpm = false.")
        await self._throttle.wait()
        evidence = await tpm.quote(qualifying_data, self._subject)
        if self._progress.state is State.ATTESTING:  # later, the agent could be the one asking
            self._first_pcrs = evidence["tpm_quote"]["pcrs"]
        return evidence

    async def _tee_quote(self, report_data: bytes) -> Evidence:
        if not (tee := self._plan.tee):
            raise Refused("no-quote", "This backend takes its quotes from the hardware alone.")
        await self._throttle.wait()
        return await tee.quote(report_data, self._subject)

    async def _investigate(self, lease: str) -> Ending | None:
        """Look for what the guest would have been told, had it renewed."""
        asked = time.monotonic()
        answer = await self._brokers.ask_about_lease(lease)
        if isinstance(answer, Ending):
            return answer
        if answer is not None:
            self.lease.compare_clocks(asked, answer)
        if not (tpm := self._plan.tpm):
            return None
        try:
            pcrs = (await tpm.quote(bytes(32), self._subject))["tpm_quote"]["pcrs"]
        except Problem:
            return None  # then the guest cannot renew either, and the lease will lapse
        for index in self.lease.steady_pcrs:
            if pcrs[index] != self._first_pcrs[index]:
                return Ending("lease-lost", "pcr-changed", f"PCR {index} changed during the run.")
        return None


def _ending_of(stop: messages.Stopped, agent_runs: bool) -> Ending:
    if agent_runs:
        code, cause, remedy = map(one_line, (stop.code, stop.cause, stop.remedy))
        return Ending("lease-lost", code, cause, remedy, observer="guest")
    outcome: Outcome = "refused" if stop.refused else "not-started"
    return Ending(outcome, stop.code, stop.cause, stop.remedy)
