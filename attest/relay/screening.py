"""Whether a request may go on, and in what form. No I/O.

The HTTP parser has already refused broken framing. What passes here is written out afresh, so the
upstream never reads the agent's own bytes as a request line, a header's name or a body's length.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from attest.base.net.calls import METHODS, matches, normal_path
from attest.base.net.hosts import as_name
from attest.base.net.relayed import RelayRule
from attest.broker.leases.relaying import TOKEN
from attest.errors import Refused

Headers = Sequence[tuple[str, str]]

HOP_BY_HOP = frozenset(
    ["connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"]
)
_DROPPED = HOP_BY_HOP | {
    *("host", "content-length", "expect"),  # the relay's to write
    # These could bring back the key in pieces or in disguise, past the scrubber.
    *("accept-encoding", "accept-charset", "range", "if-range", "request-range"),
}
# With these, a server may act on another method, path or host than the one that was checked.
_STEERING = re.compile(
    "upgrade|trailer|forwarded|destination|x-(host|forwarded-.*|original-.*|rewrite-.*|envoy-.*)"
    "|.*-(override|http-method)"
)
# What may be another's credential is drawn widely, and where the key may go, narrowly.
_CREDENTIAL = re.compile(
    r"(?!.*idempotency).*(auth|key|token\b|secret|passw|cookie|credential|jwt|signature|bearer).*"
)
_CREDENTIAL_VALUE = re.compile(r"(bearer|basic) [\w.~+/=-]+", re.IGNORECASE)
_KEY_HEADER = re.compile(
    "authorization|ocp-apim-subscription-key"
    "|(x-)?([a-z0-9]+-)?(apikey|(api|auth|access|private|subscription)-(key|token))"
)
# Not Basic, which a server decodes, and might then quote in a form that nothing scrubs.
_SCHEME = re.compile("((bearer|token|key|api-?key|bot) )?", re.IGNORECASE)
_CREDENTIAL_PARAMETER = re.compile(
    "(x[a-z]*|[a-z]*(api|app|access|auth|bearer|client|id|private|secret|session|subscription))?"
    "(key|token|secret)|auth|authorization|jwt|password|sig|(x[a-z]*)?(signature|credential)"
)
_METHOD_PARAMETER = re.compile(r"_+method|[$_]?(x-?)?http-?method(-?override)?")
_normal_path = lru_cache(maxsize=64)(normal_path)


class Head(NamedTuple):
    """A request's head, on the agent's word."""

    server_name: str  # from the TLS handshake
    method: str
    target: str
    version: tuple[int, int]
    headers: Headers

    def values(self, name: str) -> list[str]:
        return [value for each, value in self.headers if each.lower() == name]


class Screened(NamedTuple):
    """A request that is unambiguous, and carries one lease token and no other credential."""

    host: str
    port: int
    method: str
    path: str
    query: str  # with its "?"
    headers: Headers  # less the one that held the token
    slot: str  # that one's name
    scheme: str  # what stood before the token
    length: int | None  # of the body; None if it comes in chunks

    def headers_with(self, key: str) -> Headers:
        return [*self.headers, (self.slot, self.scheme + key), ("Accept-Encoding", "identity")]


def find_token(head: Head) -> str:
    for _, value in head.headers:
        if found := TOKEN.search(value):
            return found[0]
    raise Refused(
        "no-token",
        "The request carries no lease token in a header.",
        "Send the value that the manifest's secret delivers, in the key's place.",
    )


def screen(head: Head) -> Screened:
    if head.version != (1, 1):
        raise _ambiguous("it is not HTTP/1.1")
    raw_path, mark, query = head.target.partition("?")
    try:
        path = _normal_path(raw_path)
    except ValueError as error:
        raise _ambiguous(f"its target is no plain path: {error}") from None
    if query:
        _check_query(query)
    slot, scheme, headers = _sort_headers(head.headers)
    if TOKEN.search(unquote(head.target)):
        raise _misplaced("The lease token is in the URL")
    port, length = _port(head), _length(head)
    return Screened(
        head.server_name, port, head.method, path, mark + query, headers, slot, scheme, length
    )


def choose_rule(request: Screened, rules: Sequence[RelayRule]) -> RelayRule:
    """The first that allows the request."""
    here = [rule for rule in rules if (rule.host, rule.port) == (request.host, request.port)]
    if not here:
        raise Refused(
            "host-not-allowed",
            f"This token is for {rules[0].authority}, not {request.host}:{request.port}.",
        )
    allowing = [
        rule
        for rule in here
        if any(matches(pattern, request.method, request.path) for pattern in rule.allow)
    ]
    if not allowing:
        call = f"{request.method} {request.path}"
        remedy = f'The owner can add "{call}" to the relay\'s `allow`.' * (
            request.method in METHODS
        )
        raise Refused("call-not-allowed", f"No rule allows {call:.200}.", remedy)
    for rule in allowing:
        if _may_hold_key(request.slot, rule):
            return rule
    raise _misplaced(f"The key may not go in the header {request.slot:.64}")


def _may_hold_key(header: str, rule: RelayRule) -> bool:
    """Servers store and quote other headers, which would hand the key back by another road."""
    name = header.lower()
    return name == rule.header if rule.header else bool(_KEY_HEADER.fullmatch(name))


def _sort_headers(headers: Headers) -> tuple[str, str, Headers]:
    """The name of the token's header, its scheme, and the other headers that go on."""
    kept, slots = [], []
    for name, value in headers:
        credential = _names_a_credential(name)
        if not (value.isascii() and value.isprintable()):
            raise _ambiguous("a header is not printable ASCII")
        if found := TOKEN.search(value):
            slots.append((name, value[: found.start()], value[found.end() :]))
        elif credential or _CREDENTIAL_VALUE.fullmatch(value):
            raise _other_credential(f"the header {name:.64}")
        elif name.lower() not in _DROPPED:
            kept.append((name, value))
    if len(slots) != 1:
        raise _other_credential("a second lease token")
    [(slot, scheme, rest)] = slots
    if rest or not _SCHEME.fullmatch(scheme) or slot.lower() in _DROPPED:
        raise _misplaced("The lease token must stand alone, or after a word like Bearer")
    return slot, scheme, kept


@lru_cache(maxsize=256)  # a client sends the same names with every call
def _names_a_credential(header: str) -> bool:
    """Or a refusal, for a header that no request may have."""
    if TOKEN.search(header):
        raise _ambiguous("a header has the token as its name")
    plain = re.sub("[^a-z0-9]", "-", header.lower())  # as CGI and its heirs would read it
    if _STEERING.fullmatch(plain) or (plain in _DROPPED and plain != header.lower()):
        raise _ambiguous(f"it has the header {header:.64}")
    return bool(_CREDENTIAL.fullmatch(plain))


def _check_query(query: str) -> None:
    if not re.fullmatch('[!-"$-~]*', query):
        raise _ambiguous("its query has a `#`, or a character that needs an escape")
    for parameter in re.split("[&;]", query):
        name = unquote(parameter.partition("=")[0]).lower().partition("[")[0].strip("+ ")
        if _METHOD_PARAMETER.fullmatch(name):
            raise _ambiguous("its query names another method")
        if _CREDENTIAL_PARAMETER.fullmatch(re.sub("[^a-z]", "", name)):
            raise _other_credential("a key in its query")


def _port(head: Head) -> int:
    hosts = head.values("host")
    if len(hosts) != 1 or not (found := re.fullmatch("([^:]+)(?::([0-9]{1,5}))?", hosts[0])):
        raise _ambiguous("it does not have exactly one plain Host")
    if as_name(found[1].encode()) != head.server_name:
        raise Refused(
            "host-mismatch", f"Host is not {head.server_name}, the name in the handshake."
        )
    return int(found[2] or 443)


def _length(head: Head) -> int | None:
    options = {word.strip() for word in ",".join(head.values("connection")).lower().split(",")}
    if not options <= {"", "close", "keep-alive"}:
        raise _ambiguous("its Connection names other headers")
    if [value.lower() for value in head.values("expect")] not in ([], ["100-continue"]):
        raise _ambiguous("it has an unknown expectation")
    lengths, codings = head.values("content-length"), head.values("transfer-encoding")
    if [coding.lower() for coding in codings] == ["chunked"] and not lengths:
        length = None
    elif not codings and re.fullmatch("[0-9]{0,15}", ",".join(lengths)):
        length = int("".join(lengths) or 0)
    else:
        raise _ambiguous("the length of its body is unclear")
    if length != 0 and head.method in ("GET", "HEAD", "OPTIONS"):
        # A server that ignores this body would take it for the next request.
        raise _ambiguous(f"it is a {head.method} with a body")
    return length


def _ambiguous(why: str) -> Refused:
    return Refused("ambiguous-request", f"The request is ambiguous: {why}.")


def _other_credential(what: str) -> Refused:
    return Refused(
        "other-credential",
        f"Besides its lease token, the request carries {what}.",
        "Send the token once, and no other credential.",
    )


def _misplaced(cause: str) -> Refused:
    return Refused(
        "token-misplaced",
        f"{cause}.",
        "Send it in Authorization or X-Api-Key, or in the header that the relay's `header` names.",
    )
