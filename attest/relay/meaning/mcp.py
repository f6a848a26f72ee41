"""The tool that a message to a remote MCP server calls."""

from attest.base.documents import shown
from attest.errors import Refused
from attest.relay.meaning.bodies import field, header_values, name, read_object, words
from attest.relay.screening import Screened, ambiguous

_KEYS = words("jsonrpc id method params result error")
# All that a client needs in order to connect, see what there is, and follow a call that it made.
_HARMLESS = words(
    "initialize ping server/discover logging/setLevel subscriptions/listen "
    "tools/list prompts/list resources/list resources/templates/list "
    "tasks/get tasks/result tasks/cancel notifications/initialized notifications/cancelled "
    "notifications/progress notifications/roots/list_changed notifications/tasks/status"
)
_CALL = "tools/call"
_MAX_METHOD = 256  # characters that are kept, for they outlast the body


def read_message(request: Screened, body: bytes) -> tuple[str | None, str | None]:
    """The message's method, unless it is harmless, and the tool that it calls, if it calls one."""
    message = read_object(request, body)
    method = message.get("method")
    is_answer = "method" not in message and not message.keys().isdisjoint(("result", "error"))
    if message.get("jsonrpc") != "2.0" or not message.keys() <= _KEYS:
        raise ambiguous("its body is not one JSON-RPC message")
    if not (is_answer or isinstance(method, str)):
        raise ambiguous("its message has no method")
    _require_header(request, "mcp-method", method)
    if is_answer or method in _HARMLESS:
        return None, None
    if method != _CALL:
        return str(method)[:_MAX_METHOD], None
    parameters = message.get("params")
    tool = name(field(parameters, "name") if isinstance(parameters, dict) else None, "tool")
    _require_header(request, "mcp-name", tool)
    return method, tool


def not_a_tool(method: str) -> Refused:
    """The refusal of a request for a resource, a prompt, or anything else that is no tool."""
    return Refused(
        "tool-not-allowed",
        f"The rule allows only its `tools`, and {shown(method)} is no call of a tool.",
    )


def _require_header(request: Screened, header: str, value: object) -> None:
    """A gateway may route by these headers, where the server goes by the body."""
    if any(given != value for given in header_values(request, header)):
        raise ambiguous(f"its header {header} is not what its body says")
