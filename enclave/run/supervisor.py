"""Answers one guest, and decides when its run must end."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from attest.base.net.proxy import Proxy
from attest.errors import Problem, Refused
from enclave.backends import Launch
from enclave.config import BundleConfig
from enclave.events.events import as_text
from enclave.events.masking import NameMasker
from enclave.events.report import Ending, Outcome, Step
from enclave.host.identity import Host
from enclave.run import control
from enclave.run.addresses import Address
from enclave.run.brokers import ask_about_lease, fetch_receipt
from enclave.run.closure import Closure
from enclave.run.lease import LeaseWatch
from enclave.run.lifecycle import TRANSITIONS, State

QUOTES_PER_SECOND = 10
QUOTE_BURST = 10
MAX_STEPS = 64


class Supervisor:
    def __init__(
        self,
        config: BundleConfig,
        launch: Launch,
        host: Host,
        brokers: Sequence[Address],
        proxy: Proxy | None,
        began: float,
        masker: NameMasker,
    ) -> None:
        self._config = config
        self._launch = launch
        self._host = host
        self._masker = masker
        self._brokers, self._proxy = brokers, proxy
        self._quotes = control.Throttle(QUOTES_PER_SECOND, QUOTE_BURST)
        self._first_pcrs: list[str] = []
        loop = asyncio.get_running_loop()
        self._order: asyncio.Future[dict[str, Any]] = loop.create_future()
        self._began = began
        self.state = State.BOOTING
        self.lease = LeaseWatch(config.broker, launch.measurement)
        self.closure = Closure(config.broker)
        self.steps: list[Step] = []
        self._on_step: Callable[[Step], None] = lambda _: None
        self.booted = asyncio.Event()
        self.started = asyncio.Event()
        self.started_at = 0.0
        self.ending: asyncio.Future[Ending] = loop.create_future()

    def submit(self, order: dict[str, Any], on_step: Callable[[Step], None]) -> None:
        self._on_step = on_step
        for step in self.steps:
            on_step(step)
        self._order.set_result(order)

    def record(self, name: str, seconds: float) -> None:
        if len(self.steps) < MAX_STEPS:
            self.steps.append(Step(name, seconds))
            self._on_step(self.steps[-1])

    def end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)

    async def answer(self, message: control.Message) -> object:
        if message.kind not in TRANSITIONS[self.state]:
            raise Problem(f"A guest that is {self.state} does not send {message.kind!r}.")
        match message:
            case control.Ready():
                return await self._hand_out_order()
            case control.StepDone(name, seconds):
                if self.state is not State.RUNNING:  # from then on the agent could be speaking
                    self.record(name, seconds)
                return None
            case control.TpmQuote(qualifying_data):
                return await self._tpm_quote(qualifying_data)
            case control.SgxQuote(report_data):
                return await self._simulated_quote(report_data)
        self._take_note(message)
        self.state = TRANSITIONS[self.state][message.kind]
        return {}

    def _take_note(self, message: control.Message) -> None:
        match message:
            case control.Lease(statement):
                self.lease.accept(statement)
            case control.Fingerprints():
                self._masker.add(message, agent_runs=self.state is State.RUNNING)
            case control.Starting():
                self.started_at = time.monotonic()
                self.started.set()
            case control.Closed(countersignature):
                self.closure.accept(countersignature, self.lease.id)
            case control.Unclosed():
                self.closure.note(message)
            case control.Stopped():
                self.end(self._ending_of(message))

    async def watch_lease(self) -> None:
        await self.started.wait()
        self.end(await self.lease.until_lost(self._investigate))

    async def fetch_receipt(self) -> None:
        if proof := self.closure.countersignature:
            identity = self._config.broker
            self.closure.receipt = await fetch_receipt(self._brokers, identity, proof, self._proxy)

    async def _hand_out_order(self) -> dict[str, Any]:
        self.state = TRANSITIONS[self.state]["ready"]
        self.record("launched", time.monotonic() - self._began)
        self.booted.set()
        order = await self._order
        self.state = State.ATTESTING
        return order

    async def _tpm_quote(self, qualifying_data: bytes) -> dict[str, Any]:
        if not self._config.tpm:
            raise Refused("no-tpm", "This run's manifest sets tpm = false.")
        await self._quotes.wait()
        evidence = await self._host.tpm_quote(qualifying_data)
        if self.state is State.ATTESTING:  # later, the agent could be the one asking
            self._first_pcrs = evidence["tpm_quote"]["pcrs"]
        return evidence

    async def _simulated_quote(self, report_data: bytes) -> dict[str, bytes]:
        if not self._launch.simulated:
            raise Refused("no-quote", "This backend takes its quotes from the hardware alone.")
        await self._quotes.wait()
        signer: dict[str, Any] = {}
        if enclave := self._launch.enclave:
            mrsigner = bytes.fromhex(enclave.mrsigner)
            signer = {"mrsigner": mrsigner, "isv_prod_id": enclave.product, "isv_svn": enclave.svn}
        quote = self._host.simulated_quote(self._launch.measurement, report_data, **signer)
        return {"quote": quote}

    def _ending_of(self, stop: control.Stopped) -> Ending:
        if self.state is State.RUNNING:
            # The agent can send this too.
            code, cause, remedy = map(as_text, (stop.code, stop.cause, stop.remedy))
            return Ending("lease-lost", code, cause, remedy, observer="guest")
        outcome: Outcome = "refused" if stop.refused else "not-started"
        return Ending(outcome, stop.code, stop.cause, stop.remedy)

    async def _investigate(self, lease: str) -> Ending | None:
        """Look for what the guest would have been told, had it renewed."""
        asked = time.monotonic()
        answer = await ask_about_lease(self._brokers, self._config.broker, lease, self._proxy)
        if isinstance(answer, Ending):
            return answer
        if answer is not None:
            self.lease.compare_clocks(asked, answer)
        if not self._config.tpm:
            return None
        try:
            pcrs = (await self._host.tpm_quote(bytes(32)))["tpm_quote"]["pcrs"]
        except Problem:
            return None  # then the guest cannot renew either, and the lease will lapse
        for index in self.lease.steady_pcrs:
            if pcrs[index] != self._first_pcrs[index]:
                return Ending("lease-lost", "pcr-changed", f"PCR {index} changed during the run.")
        return None
