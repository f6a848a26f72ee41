"""How the relay says no: each refusal's status, and the response that carries it."""

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from attest.base.serving import json_response, log, log_crash
from attest.errors import Problem, Refused
from attest.relay.upstream import failure

_STATUSES = {
    "ambiguous-request": 400,
    "body-timed-out": 408,
    "body-too-large": 413,
    "host-mismatch": 421,
    **dict.fromkeys(["no-token", "unknown-token", "other-credential", "token-misplaced"], 401),
    **dict.fromkeys(["budget-spent", "too-many-calls"], 429),
    **dict.fromkeys(["budget-reserved", "too-many-approvals"], 429),
    **dict.fromkeys(["upstream-unreachable", "upstream-failed", "upstream-unverified"], 502),
    **dict.fromkeys(["upstream-not-public", "unscrubbable-response", "proxy-failed"], 502),
    **dict.fromkeys(["relay-unavailable", "rules-changed"], 503),
}
_WORTH_RETRYING = (
    *("too-many-calls", "relay-unavailable", "budget-reserved", "rules-changed"),
    *("upstream-unreachable", "upstream-failed", "proxy-failed"),
)
_BROKEN = (aiohttp.ClientError, HttpProcessingError, web.RequestPayloadError, OSError)


def as_refusal(error: Exception) -> Refused:
    """Whatever went wrong, the answer is no. An error's own text never reaches the agent."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, _BROKEN):
        return failure(error)
    if isinstance(error, Problem):
        log.warning("The relay cannot work: %s", error.cause)
    else:
        log_crash("relay", error)
    return unavailable("The relay failed.")


def unavailable(cause: str) -> Refused:
    """The refusal for a fault on the owner's side."""
    return Refused("relay-unavailable", cause, "See the broker's log.")


def refusal_response(refusal: Refused) -> web.Response:
    """In the shape from which the openai and anthropic SDKs take their messages."""
    message = f"enclave-runner relay: {refusal.cause} {refusal.remedy}".rstrip()
    error = {"type": "relay_refusal", "code": refusal.code, "message": message}
    response = json_response({"type": "error", "error": error}, _STATUSES.get(refusal.code, 403))
    response.headers["X-Should-Retry"] = str(refusal.code in _WORTH_RETRYING).lower()
    response.force_close()  # whatever follows a refused request is not read as another
    return response
