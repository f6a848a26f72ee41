"""Gets the first lease, keeps it current, and ends the process when it is lost."""

import _thread
import os
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from attest.wire import kbs
from enclave.guest.failures import Failure, Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink, stop

_ATTEMPTS = 5
_TIMEOUT = 20.0
_FIRST_PAUSE = 0.1
_FINISH_TIMEOUT = 2.0
_SHORT_RUN = 10.0  # seconds
# Early enough for the exchange to finish within the period.
_RENEW_AT = 0.8
# An exchange was held up, or overtaken by an earlier one that was. They say nothing of the lease.
_STALE = ("nonce-expired", "unknown-session", "not-attested")

_exchanging = _thread.allocate_lock()
_closing = _thread.allocate_lock()

_T = TypeVar("_T")
Pause = Callable[[float], None]  # may return early


def attest_first(attester: Attester, runner: RunnerLink) -> None:
    with_retries(lambda: attester.attest(runner, _TIMEOUT))


def with_retries(ask: Callable[[], _T]) -> _T:
    """Each try is a new connection, and so may meet another replica."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return ask()
        except Outage:
            time.sleep(backoff(attempt, _TIMEOUT))
    return ask()


def keep_renewing(attester: Attester, pause: Pause) -> None:
    # Below `threading`, so that an agent which joins all of its threads does not wait for ours.
    _thread.start_new_thread(_renew_until_lost, (attester, pause))


def stop_renewing() -> None:
    _closing.acquire()
    # Native code must not be running in that thread while the interpreter is torn down.
    _exchanging.acquire(timeout=1)


def give_back(attester: Attester) -> None:
    """The lease of a run that could not start. If this fails, it lapses."""
    if attester.lease:
        try:
            attester.ask_as_holder(kbs.FINISH_PATH, {}, _FINISH_TIMEOUT)
        except Failure:
            return


def _renew_until_lost(attester: Attester, pause: Pause) -> NoReturn:
    try:
        while True:
            due = attester.lease_began + attester.lease["renew"] * _RENEW_AT
            while (left := due - time.monotonic()) > 0:
                pause(min(left, _SHORT_RUN))
                attester.hang_up()
            _renew(attester, pause)
    except Failure as failure:
        lost = Refusal(failure.code, failure.cause, failure.remedy)
    except Exception as error:  # noqa: BLE001 (whatever stops renewal must stop the agent)
        lost = Refusal("renewal-failed", f"Renewing the lease failed: {type(error).__name__}.")
    _closing.acquire()  # a late renewal may have lost only to the close, whose answer counts
    stop(lost)


def _renew(attester: Attester, pause: Pause) -> None:
    period = attester.lease["renew"]
    attempt = 0
    while True:
        try:
            with _exchanging, RunnerLink() as runner:
                return attester.attest(runner, min(_TIMEOUT, max(period, 1.0)))
        except (Outage, Refusal, OSError) as outage:
            if isinstance(outage, Refusal) and outage.code not in _STALE:
                raise
            if time.monotonic() >= attester.lease_lapses:
                raise Refusal("lease-lapsed", f"The lease lapsed unrenewed. {outage}") from None
        pause(backoff(attempt, period / 4))
        attempt += 1


def backoff(attempt: int, longest: float) -> float:
    """With jitter, so that guests do not all return at once to a broker that has just restarted."""
    jitter = 0.5 + os.urandom(1)[0] / 510
    return min(longest, _FIRST_PAUSE * 2.0 ** min(attempt, 16)) * jitter
