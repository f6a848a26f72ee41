"""Whether a request may be forwarded, and in what form. No I/O.

The HTTP parser has already refused broken framing. What passes here is written out afresh, so the
upstream never reads the agent's own bytes as a request line, a header's name or a body's length.
"""

import base64
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from attest.base.net.calls import normal_path
from attest.base.net.hosts import as_name
from attest.base.net.relayed import TOKEN
from attest.errors import Refused

Headers = Sequence[tuple[str, str]]

HOP_BY_HOP = frozenset(
    ["connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"]
)
DROPPED = HOP_BY_HOP | {
    *("host", "content-length", "expect"),  # the relay writes these itself
    # With these, the key could come back in pieces or in a form that the scrubber misses.
    *("accept-encoding", "accept-charset", "range", "if-range", "request-range"),
}
# With these, a server may act on another method, path or host than the one that was checked.
_REROUTING = re.compile(
    "upgrade|trailer|forwarded|destination|x-(host|forwarded-.*|original-.*|rewrite-.*|envoy-.*)"
    "|.*-(override|http-method)"
)
# Wide on purpose: with a credential of its own, a request could act on an attacker's account.
_CREDENTIAL_WORD = r"auth|key|token\b|secret|passw|cookie|credential|jwt|signature|bearer"
_CREDENTIAL = re.compile(
    f"(?!.*idempotency|x-amz-(meta|server-side-encryption)-).*({_CREDENTIAL_WORD}).*"
)
_CREDENTIAL_VALUE = re.compile(r"(bearer|basic) [\w.~+/=-]+", re.IGNORECASE)
_CREDENTIAL_PARAMETER = re.compile(
    "(x[a-z]*|[a-z]*(api|app|access|auth|bearer|client|id|private|secret|session|subscription))?"
    "(key|token|secret)|auth|authorization|jwt|password|sig|(x[a-z]*)?(signature|credential)"
    "|awsaccesskeyid"
)
_WEBSOCKET_HEADERS = frozenset(
    ["connection", "upgrade", *(f"sec-websocket-{x}" for x in ("key", "version", "extensions"))]
)
# Google's servers take any header from `$httpHeaders`.
_OVERRIDING_PARAMETER = re.compile(r"_+method|[$_]?(x-?)?http-?method(-?override)?|\$httpheaders")
_normal_path = lru_cache(maxsize=64)(normal_path)


class Head(NamedTuple):
    """A request's head, as the agent sent it."""

    server_name: str  # from the TLS handshake
    method: str
    target: str
    version: tuple[int, int]
    headers: Headers

    def values(self, name: str) -> list[str]:
        return [value for each, value in self.headers if each.lower() == name]

    @property
    def authorization(self) -> str:
        return next(iter(self.values("authorization")), "")

    @property
    def basic(self) -> str:
        """USER:PASSWORD, if the request has Basic authentication."""
        scheme, _, encoded = self.authorization.partition(" ")
        try:
            return base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
        except ValueError:
            return ""

    @property
    def parameters(self) -> list[str]:
        """Those of the query, each as it was sent."""
        return self.target.partition("?")[2].split("&")

    def without_parameter(self, parameter: str) -> "Head":
        others = self.parameters
        others.remove(parameter)
        path = self.target.partition("?")[0]
        return self._replace(target=f"{path}?{'&'.join(others)}" if others else path)


class Screened(NamedTuple):
    """A request that every server reads in the same way."""

    host: str
    port: int
    method: str
    path: str
    query: str  # with its "?"
    headers: Headers
    length: int | None  # of the body; None if it comes in chunks
    websocket: bool = False  # whether it asks to open one


def screen(head: Head) -> Screened:
    """Refuse a request that is ambiguous, or has a credential left once its token is removed."""
    if head.version != (1, 1):
        raise ambiguous("it is not HTTP/1.1")
    if websocket := _opens_websocket(head):
        others = [each for each in head.headers if each[0].lower() not in _WEBSOCKET_HEADERS]
        if re.search(_CREDENTIAL_WORD, ",".join(head.values("sec-websocket-protocol")).lower()):
            raise other_credential("a key as a WebSocket subprotocol")
        # google-genai begins this path with two slashes. It is matched and sent with one.
        head = head._replace(headers=others, target=re.sub("^//", "/", head.target))
    raw_path, mark, query = head.target.partition("?")
    try:
        path = _normal_path(raw_path)
    except ValueError as error:
        raise ambiguous(f"its target is no plain path: {error}") from None
    if query:
        _check_query(query)
    for name, value in head.headers:
        check_header(name, value)
        if TOKEN.search(value):
            raise other_credential("a second lease token")
        if _names_a_credential(name) or _CREDENTIAL_VALUE.fullmatch(value):
            raise other_credential(f"the header {name:.64}")
    if TOKEN.search(unquote(head.target)):
        raise Refused(
            "token-misplaced", "The lease token is in the URL.", "Send it only in the key's place."
        )
    headers = [(name, value) for name, value in head.headers if name.lower() not in DROPPED]
    where = head.server_name, _port(head), head.method, path, mark + query
    return Screened(*where, headers, _length(head), websocket)


def _opens_websocket(head: Head) -> bool:
    """RFC 6455 section 4.2.1. Any other upgrade is refused with the headers that reroute."""
    keys = head.values("sec-websocket-key")
    return (
        head.method == "GET"
        and [value.lower() for value in head.values("upgrade")] == ["websocket"]
        and _connection_options(head) - {"keep-alive"} == {"upgrade"}
        and head.values("sec-websocket-version") == ["13"]
        and bool(re.fullmatch("[A-Za-z0-9+/]{22}==", ",".join(keys)))
    )


def check_header(name: str, value: str) -> None:
    """Refuse a header that no request may have."""
    _checked_name(name)
    if not (value.isascii() and value.isprintable()):
        raise ambiguous("a header is not printable ASCII")


@lru_cache(maxsize=256)  # a client sends the same names with every call
def _checked_name(header: str) -> str:
    """The name as CGI and its successors read it: in lower case, with every mark a hyphen."""
    if TOKEN.search(header):
        raise ambiguous("a header has the token as its name")
    plain = re.sub("[^a-z0-9]", "-", header.lower())
    if _REROUTING.fullmatch(plain) or (plain in DROPPED and plain != header.lower()):
        raise ambiguous(f"it has the header {header:.64}")
    return plain


@lru_cache(maxsize=256)
def _names_a_credential(header: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(_checked_name(header)))


def _check_query(query: str) -> None:
    if not re.fullmatch('[!-"$-~]*', query):
        raise ambiguous("its query has a `#`, or a character that needs an escape")
    for name in parameter_names(query):
        if _OVERRIDING_PARAMETER.fullmatch(name):
            raise ambiguous("its query names another method, or headers")
        if _CREDENTIAL_PARAMETER.fullmatch(re.sub("[^a-z]", "", name)):
            raise other_credential("a key in its query")
        if name == "upload_id":  # Google's: it could be that of an upload to another account
            raise other_credential("the id of an upload that it did not begin")


def parameter_names(query: str) -> list[str]:
    """As the most lenient server reads them."""
    names = (unquote(each.partition("=")[0]) for each in re.split("[&;]", query))
    return [name.lower().partition("[")[0].strip("+ ") for name in names]


def _port(head: Head) -> int:
    hosts = head.values("host")
    if len(hosts) != 1 or not (found := re.fullmatch("([^:]+)(?::([0-9]{1,5}))?", hosts[0])):
        raise ambiguous("it does not have exactly one plain Host")
    if as_name(found[1].encode()) != head.server_name:
        raise Refused(
            "host-mismatch", f"Host is not {head.server_name}, the name in the handshake."
        )
    return int(found[2] or 443)


def _connection_options(head: Head) -> set[str]:
    return {word.strip() for word in ",".join(head.values("connection")).lower().split(",")}


def _length(head: Head) -> int | None:
    if not _connection_options(head) <= {"", "close", "keep-alive"}:
        raise ambiguous("its Connection names other headers")
    if [value.lower() for value in head.values("expect")] not in ([], ["100-continue"]):
        raise ambiguous("it has an unknown expectation")
    lengths, codings = head.values("content-length"), head.values("transfer-encoding")
    if [coding.lower() for coding in codings] == ["chunked"] and not lengths:
        length = None
    elif not codings and re.fullmatch("[0-9]{0,15}", ",".join(lengths)):
        length = int("".join(lengths) or 0)
    else:
        raise ambiguous("the length of its body is unclear")
    if length != 0 and head.method in ("GET", "HEAD", "OPTIONS"):
        # A server that ignores this body would take it for the next request.
        raise ambiguous(f"it is a {head.method} with a body")
    return length


def ambiguous(why: str) -> Refused:
    """The refusal for a request that two servers could read differently."""
    return Refused("ambiguous-request", f"The request is ambiguous: {why}.")


def other_credential(what: str) -> Refused:
    """The refusal for a request that could act on another account than the owner's."""
    return Refused(
        "other-credential",
        f"Besides its lease token, the request carries {what}.",
        "Send the token once, and no other credential.",
    )
