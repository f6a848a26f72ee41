"""Gets the first lease, keeps it current, and ends the process when it is lost."""

import _thread
import atexit
import os
import time
from typing import NoReturn

from attest.wire import kbs
from enclave.guest.failures import Failure, Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink, stop

_FIRST_ATTEMPTS = 5
_TIMEOUT = 20.0
_FIRST_PAUSE = 0.1
_FINISH_TIMEOUT = 2.0
# Early enough for the exchange to finish within the period.
_RENEW_AT = 0.8

_exchanging = _thread.allocate_lock()


def attest_first(attester: Attester, runner: RunnerLink) -> None:
    for attempt in range(_FIRST_ATTEMPTS):
        try:
            return attester.attest(runner, _TIMEOUT)
        except Failure as failure:
            if not isinstance(failure, Outage) or attempt == _FIRST_ATTEMPTS - 1:
                _give_back(attester)  # a secret can fail after the lease has begun
                raise
        time.sleep(_backoff(attempt, _TIMEOUT))
    return None


def keep_renewing(attester: Attester) -> None:
    # Below `threading`, so that an agent which joins all of its threads does not wait for ours.
    _thread.start_new_thread(_renew_until_lost, (attester,))
    atexit.register(_leave, attester, os.getpid())  # the first, so it runs after the agent's own


def _leave(attester: Attester, owner: int) -> None:
    if os.getpid() == owner:
        # Native code must not be running in that thread while the interpreter is torn down.
        _exchanging.acquire(timeout=1)
        _give_back(attester)


def _give_back(attester: Attester) -> None:
    """Only where a cap makes it worth a connection. If this fails, the lease lapses."""
    if attester.lease.get("capped"):
        try:
            attester.ask_as_holder(kbs.FINISH_PATH, {}, _FINISH_TIMEOUT)
        except Failure:
            return


def _renew_until_lost(attester: Attester) -> NoReturn:
    try:
        while True:
            due = attester.lease_began + attester.lease["renew"] * _RENEW_AT
            time.sleep(max(0.0, due - time.monotonic()))
            _renew(attester)
    except Failure as failure:
        stop(Refusal(failure.code, failure.cause, failure.remedy))
    except Exception as error:  # noqa: BLE001 (whatever stops renewal must stop the agent)
        stop(Refusal("renewal-failed", f"Renewing the lease failed: {type(error).__name__}."))


def _renew(attester: Attester) -> None:
    period = attester.lease["renew"]
    attempt = 0
    while True:
        try:
            with _exchanging, RunnerLink() as runner:
                return attester.attest(runner, min(_TIMEOUT, max(period, 1.0)))
        except (Outage, OSError) as outage:
            lease = attester.lease
            if time.monotonic() >= attester.lease_began + lease["exp"] - lease["iat"]:
                raise Refusal("lease-lapsed", f"The lease lapsed unrenewed. {outage}") from None
        time.sleep(_backoff(attempt, period / 4))
        attempt += 1


def _backoff(attempt: int, longest: float) -> float:
    """With jitter, so that guests do not all return at once to a broker that has just restarted."""
    jitter = 0.5 + os.urandom(1)[0] / 510
    return min(longest, _FIRST_PAUSE * 2.0 ** min(attempt, 16)) * jitter
