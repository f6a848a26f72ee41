"""The end of a run: one signed statement, which the broker countersigns."""

from collections.abc import Mapping
from time import monotonic, sleep
from typing import Any

from enclave.guest.failures import Failure, Outage
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink
from enclave.guest.renewal import backoff

__all__ = ["close"]

_TIMEOUT = 5.0  # seconds for one attempt
_PATIENCE = 5.0  # for a broker to come back
_PATIENCE_FOR_RECEIPT = 60.0
_MAX_WORDS, _MAX_CHARACTERS = 256, 1024  # that a receipt takes


def close(
    attester: Attester, manifest: bytes, order: Mapping[str, Any], outcome: Mapping[str, Any]
) -> None:
    """`order` is the runner's, and `outcome` has what `closing_claims` takes of the run."""
    failures = [_text(each) for each in outcome["failures"]]
    request = {
        **attester.sign_closing(manifest, **{**outcome, "failures": failures}),
        "reported": {
            "backend": _text(order["backend"]),
            "args": [_text(word) for word in order["args"][:_MAX_WORDS]],
        },
    }
    patience = _PATIENCE_FOR_RECEIPT if order["needs_closing"] else _PATIENCE
    deadline, attempt = min(monotonic() + patience, attester.lease_lapses), 0
    while True:
        try:
            return _tell_runner("closed", countersignature=attester.close(request, _TIMEOUT))
        except Failure as failure:
            refused = not isinstance(failure, Outage)
            # At once, because the runner may kill the run while this goes on trying.
            _tell_runner(
                "unclosed",
                refused=refused,
                code=failure.code,
                cause=" ".join([*failures, failure.cause])[:_MAX_CHARACTERS],
                whole=not failures,
                statement=request["statement"],
            )
            if refused or (attempt and monotonic() >= deadline):
                return None
        if attempt:  # the first try may only have found its kept connection dead
            sleep(backoff(attempt - 1, 1.0))
        attempt += 1


def _tell_runner(kind: str, **fields: object) -> None:
    try:
        with RunnerLink(_TIMEOUT) as runner:
            runner.ask(kind, **fields)
    except (Failure, OSError, ValueError):
        return  # then it reports a run that did not close


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()[:_MAX_CHARACTERS]
