"""How the relay says no: each refusal's status, and the response that carries it."""

from html import escape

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
    "token-refused": 502,
    **dict.fromkeys(["relay-unavailable", "rules-changed"], 503),
}
_WORTH_RETRYING = (
    *("too-many-calls", "relay-unavailable", "budget-reserved", "rules-changed"),
    *("upstream-unreachable", "upstream-failed", "proxy-failed"),
)
_JSON_RPC_SERVER_ERROR = -32099
_BROKEN = (aiohttp.ClientError, HttpProcessingError, web.RequestPayloadError, OSError)


class Unlisted(Refused):
    """A refusal that the owner can lift by adding `item` to the list `key` of the relay's rule."""

    def __init__(self, code: str, cause: str, key: str, item: str) -> None:
        remedy = f'The owner can add "{item}" to the relay\'s `{key}`.' if item else ""
        super().__init__(code, cause, remedy)
        self.key, self.item = key, item


def explanation(refusal: Refused) -> dict[str, str]:
    """What the store keeps of a refusal besides its code. See attest.broker.runs.denials."""
    lifted_by = {"key": refusal.key, "item": refusal.item} if isinstance(refusal, Unlisted) else {}
    return {"cause": refusal.cause, "remedy": refusal.remedy, **lifted_by}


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


def refusal_response(
    refusal: Refused, *, for_s3: bool = False, for_mcp: bool = False
) -> web.Response:
    """In the shapes from which the SDKs of OpenAI, Anthropic, Google, AWS and MCP take messages."""
    code, status = refusal.code, _STATUSES.get(refusal.code, 403)
    message = f"enclave-runner relay: {refusal.cause} {refusal.remedy}".rstrip()
    if for_s3:
        xml = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        response = web.Response(status=status, text=xml, content_type="application/xml")
    elif for_mcp:
        failed = {"code": _JSON_RPC_SERVER_ERROR, "message": message, "data": {"code": code}}
        response = json_response({"jsonrpc": "2.0", "id": None, "error": failed}, status)
    else:
        error = {"type": "relay_refusal", "code": code, "message": message}
        response = json_response({"type": "error", "error": error, "message": message}, status)
    response.headers["X-Amzn-ErrorType"] = code
    if code == "no-token":  # git sends its password only once it is asked for one
        response.headers["WWW-Authenticate"] = 'Basic realm="enclave-runner relay"'
    response.headers["X-Should-Retry"] = str(refusal.code in _WORTH_RETRYING).lower()
    response.force_close()  # whatever follows a refused request is not read as another
    return response
