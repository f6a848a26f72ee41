"""The end of a run: one signed statement, which the broker countersigns."""

from contextlib import suppress
from hashlib import sha256
from time import monotonic, sleep

from attest.wire.closing import CLOSING, ClosingClaims, Outcome
from enclave.contract.messages import Closed, Order, Unclosed
from enclave.guest.failures import Failure, Outage
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink
from enclave.guest.renewal import backoff

_TIMEOUT = 5.0  # seconds for one attempt
_RETRY_SECONDS, _RETRY_SECONDS_FOR_RECEIPT = 5.0, 60.0  # for a broker to come back
_MAX_WORDS, _MAX_CHARACTERS = 256, 1024  # that a receipt takes


def close(attester: Attester, manifest: bytes, order: Order, outcome: Outcome) -> None:
    """Sign the outcome, send it to the broker, and tell the runner how that went."""
    failures = outcome["failures"] = [_text(each) for each in outcome["failures"]]
    claims: ClosingClaims = {
        "broker": attester.broker_digest,
        "lease": attester.lease["id"],
        "job": attester.job_id,
        "manifest_sha256": sha256(manifest).hexdigest(),
        **outcome,
    }
    statement = attester.sign(CLOSING, claims)
    request = {
        "lease": claims["lease"],
        "statement": statement,
        "manifest": manifest.decode(),
        "reported": {
            "backend": _text(order["backend"]),
            "args": [_text(word) for word in order["args"][:_MAX_WORDS]],
        },
    }
    seconds = _RETRY_SECONDS_FOR_RECEIPT if order["needs_closing"] else _RETRY_SECONDS
    deadline, attempt = min(monotonic() + seconds, attester.lease_lapses), 0
    while True:
        try:
            return _tell_runner(Closed(countersignature=attester.close(request, _TIMEOUT)))
        except Failure as failure:
            unclosed = Unclosed(
                refused=not isinstance(failure, Outage),
                code=failure.code,
                cause=" ".join([*failures, failure.cause])[:_MAX_CHARACTERS],
                whole=not failures,
                statement=statement,
            )
        _tell_runner(unclosed)  # at once, because the runner may kill the run while this retries
        if unclosed.refused or (attempt and monotonic() >= deadline):
            return None
        if attempt:  # the first try may only have found its idle connection dead
            sleep(backoff(attempt - 1, 1.0))
        attempt += 1


def _tell_runner(message: Closed | Unclosed) -> None:
    # If this fails, the runner reports a run that did not close.
    with suppress(Failure, OSError), RunnerLink(timeout=_TIMEOUT) as runner:
        runner.ask(message)


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()[:_MAX_CHARACTERS]
