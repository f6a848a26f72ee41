"""Gets the first lease, keeps it current, and ends the run when it is lost."""

import _thread
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from attest.wire import kbs
from enclave.contract.messages import STANDING_BY, StepDone
from enclave.guest.failures import Failure, Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink, stop

_ATTEMPTS = 5
_TIMEOUT = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_HANDOVER_PAUSE, _HANDOVER_SECONDS = 0.2, 120.0
_FINISH_TIMEOUT = 2.0
_SHORT_RUN = 10.0  # seconds
# Early enough for the exchange to finish within the period.
_RENEW_AT = 0.8
# An exchange was held up, or overtaken by an earlier one that was. They say nothing of the lease.
_STALE = ("nonce-expired", "unknown-session", "not-attested")

_T = TypeVar("_T")


def attest_first(attester: Attester, runner: RunnerLink, seconds: float, standby: bool) -> None:
    """Go on trying for `seconds`, because a pod's network can come up after it has started.

    With `standby`, a run that lacks only a free lease of its order asks until it gets one.
    """
    began, stands_by = time.monotonic(), False
    while True:
        try:
            return with_retries(lambda: attester.attest(runner, _TIMEOUT))
        except Outage as outage:
            is_early = outage.code == "broker-unreachable" and time.monotonic() < began + seconds
            if not (is_early or stands_by):
                raise
        except Refusal as refusal:
            if not (standby and refusal.code == kbs.ORDER_FULL):
                raise
            stands_by, waited = True, time.monotonic() - began
            runner.tell(StepDone(name=STANDING_BY, seconds=0.0))
            # Callers wait during a handover, and none does for a spare that stands by for days.
            time.sleep(_HANDOVER_PAUSE if waited < _HANDOVER_SECONDS else _LONGEST_PAUSE)


def with_retries(ask: Callable[[], _T]) -> _T:
    """Retry after an outage. Each try is a new connection, and so may meet another replica."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return ask()
        except Outage:
            time.sleep(backoff(attempt, _LONGEST_PAUSE))
    return ask()


def give_back(attester: Attester) -> None:
    """End the lease of a run that could not start. If this fails, the lease lapses."""
    if attester.lease:
        with suppress(Failure):
            attester.ask_as_holder(kbs.FINISH_PATH, {}, _FINISH_TIMEOUT)


class Renewal:
    """Renews in a thread. If the lease is lost, it kills the process `agent` and then its own."""

    def __init__(self, attester: Attester, agent: int) -> None:
        self._attester = attester
        self._agent: int | None = agent
        self._ending = _thread.allocate_lock()
        self._stopped = False
        self.then: Callable[[], None] = lambda: None  # the last step of each renewal

    def start(self) -> None:
        _thread.start_new_thread(self._renew_until_lost, ())

    def note_agent_ended(self) -> None:
        """From now on a lost lease stops nothing: the outputs are sealed, and the close decides."""
        with self._ending:
            self._agent = None

    def stop(self) -> None:
        self.note_agent_ended()
        self._stopped = True

    def _renew_until_lost(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the loop
        attester = self._attester
        try:
            while not self._stopped:
                due = attester.lease_began + attester.lease["renew"] * _RENEW_AT
                while (left := due - time.monotonic()) > 0:
                    time.sleep(min(left, _SHORT_RUN))
                    if idle := attester.take_idle_connection():  # a long run keeps none open
                        idle.close()
                self._renew()
        except Failure as failure:
            self._lose(Refusal(failure.code, failure.cause, failure.remedy))
        except Exception as error:  # noqa: BLE001 (whatever stops renewal must stop the agent)
            cause = f"Renewing the lease failed: {type(error).__name__}."
            self._lose(Refusal("renewal-failed", cause))

    def _renew(self) -> None:
        attester, attempt = self._attester, 0
        period = attester.lease["renew"]
        while not self._stopped:
            try:
                with RunnerLink() as runner:
                    attester.attest(runner, min(_TIMEOUT, max(period, 1.0)))
                return self.then()
            except (Outage, Refusal, OSError) as outage:
                if isinstance(outage, Refusal) and outage.code not in _STALE:
                    raise
                if time.monotonic() >= attester.lease_lapses:
                    raise Refusal("lease-lapsed", f"The lease lapsed unrenewed. {outage}") from None
            time.sleep(backoff(attempt, period / 4))
            attempt += 1
        return None

    def _lose(self, refusal: Refusal) -> None:
        with self._ending:
            if self._agent:
                with suppress(ProcessLookupError):
                    os.kill(self._agent, signal.SIGKILL)
                stop(refusal)


def backoff(attempt: int, longest: float) -> float:
    """Seconds to wait. Jitter keeps guests from all returning at once to a restarted broker."""
    jitter = 0.5 + os.urandom(1)[0] / 510
    return min(longest, _FIRST_PAUSE * 2.0 ** min(attempt, 16)) * jitter
