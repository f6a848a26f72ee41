"""Which calls wait for the owner, and the text that the owner sees.

`allow` must match no more than the owner meant, and `approve` no less. So here a path matches if
any server could read it as the pattern's.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product

from attest.base.net.calls import readings
from attest.base.net.meaning_keys import TOOL
from attest.base.text import printable
from attest.relay.meaning.bodies import (
    header_values,
    read_json,
    require_no_repeats,
    require_uncompressed,
)
from attest.relay.screening import Screened

MAX_BODY = 1024 * 1024  # bytes of a call that waits

# These differ between an SDK's tries. They are not sent, so that an approval can cover all that is.
_PER_TRY = re.compile(
    "x-stainless-retry-count|amz-sdk-request|amz-sdk-invocation-id|x-amz-date|x-ms-date|date"
    "|traceparent|tracestate|sentry-trace|x-amzn-trace-id|x-ms-client-request-id",
    re.IGNORECASE,
)
_SLICE, _OVERLAP = 64 * 1024, 64  # bytes; the second is more than any spelling of `_method`
_ESCAPED = "(Below, what cannot be shown appears as an escape, and a backslash as two.)"
_OTHER_CHARSET = re.compile(r"""charset\s*=\s*+"?+(?!utf-?8|us-ascii|iso-8859-1)""", re.IGNORECASE)
_METHOD_FIELD = re.compile(  # `_method`, with any of its letters escaped as in a form or in JSON
    rb"(?<![a-z0-9])(?:[_.]|(?:%|\\u00)(?:5f|2e))"
    + b"".join(rb"(?:%c|(?:%%|\\u00)%x)" % (letter, letter) for letter in b"method")
    + rb"(?![a-z0-9_])",
    re.IGNORECASE,
)


def methods_held(patterns: Collection[str], path: str) -> set[str]:
    """The methods for which a call to this path waits, perhaps with "*" among them."""
    calls = [each.split(" ") for each in patterns if not each.startswith(TOOL)]
    given = _spellings(path) if calls else set()
    return {
        method
        for method, wanted in calls
        if any(_matches(*pair) for pair in product(_pattern_spellings(wanted), given))
    }


def holds_method(held: Collection[str], method: str) -> bool:
    """Servers answer HEAD by running what they would for GET."""
    return "*" in held or method in held or (method == "HEAD" and "GET" in held)


def names_a_method(request: Screened, body: bytes) -> bool:
    """Whether a POST may ask, as Rails and Laravel allow, to be taken for another method."""
    require_uncompressed(request)
    if _OTHER_CHARSET.search(",".join(header_values(request, "content-type"))):
        return True  # we could not find the field
    starts = range(0, len(body), _SLICE)  # one long search would keep the GIL from other calls
    return any(_METHOD_FIELD.search(body, at, at + _SLICE + _OVERLAP) for at in starts)


def holds_tool(patterns: Collection[str], tool: str) -> bool:
    """Whether a call of this tool waits, under any spelling of its name."""
    return _plain(TOOL + tool) in {_plain(each) for each in patterns if each.startswith(TOOL)}


def is_retry(request: Screened) -> bool:
    """Whether the SDK says that it has sent this before."""
    counts = header_values(request, "x-stainless-retry-count")
    attempts = " ".join(header_values(request, "amz-sdk-request"))
    return any(count != "0" for count in counts) or bool(re.search(r"attempt=(?!1\b)", attempts))


def steady(request: Screened) -> Screened:
    """The request as it is at every try."""
    headers = [each for each in request.headers if not _PER_TRY.fullmatch(each[0])]
    return request._replace(headers=headers)


def as_text(request: Screened, body: bytes) -> str:
    """All that is sent, less the secret. No two requests have the same text."""
    require_uncompressed(request)
    # The owner might read the first of two amounts, and the server the last.
    if body and re.search(r"\bjson\b", "".join(header_values(request, "content-type")).lower()):
        read_json(body)
    else:
        require_no_repeats(body)
    port = "" if request.port == 443 else f":{request.port}"
    lines = [f"{request.method} https://{request.host}{port}{request.path}{request.query}"]
    lines += [f"{name}: {value}" for name, value in request.headers]
    text = body.decode(errors="surrogateescape")
    if not text.replace("\n", "").isprintable():
        lines.append(_ESCAPED)
        text = printable(body.replace(b"\\", b"\\\\").decode(errors="surrogateescape"))
    return "\n".join([*lines, "", text])


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _spellings(path: str) -> set[tuple[str, ...]]:
    """The path's segments in each reading, less all that some server ignores."""
    found = set()
    for reading in set(readings(path)):
        folded = (each.upper().casefold().strip().rstrip(". ") for each in reading.split("/"))
        segments = tuple(filter(None, folded))
        found.add(segments)
        if segments:  # to Rails and others, `/pay.json` is `/pay`
            found.add((*segments[:-1], segments[-1].partition(".")[0] or segments[-1]))
    return found


_pattern_spellings = lru_cache(maxsize=1024)(_spellings)


def _matches(wanted: tuple[str, ...], given: tuple[str, ...]) -> bool:
    """As `allow` matches, but a star may stand for nothing, and `/**` covers its parent too."""
    if wanted[-1:] == ("**",):
        wanted = wanted[:-1]
        given = given[: len(wanted)]
    return len(wanted) == len(given) and all(map(_matches_segment, wanted, given))


def _matches_segment(wanted: str, given: str) -> bool:
    if "*" in wanted:
        return fnmatchcase(given, re.sub(r"[?[]", r"[\g<0>]", wanted))
    # An id is often read as a number, so that `007` is `7`.
    return given == wanted or (wanted.isdigit() and given.lstrip("+0") == wanted.lstrip("0"))
