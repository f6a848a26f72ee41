"""Paths in one spelling, and the "METHOD /path" patterns that allow them.

The relay matches and forwards that one spelling. Servers disagree on what an escaped separator
means, so a pattern must match a path in every way that one of them might read it.
"""

import re
import string
import unicodedata
from functools import lru_cache
from itertools import product
from urllib.parse import unquote

from attest.base.documents import shown
from attest.errors import BadInput

# Not TRACE, which echoes the request, nor CONNECT.
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
# Stands for the method of a GET that opens one. A session is many calls, so `*` leaves it out.
WEBSOCKET = "WEBSOCKET"
VERBS = (*METHODS, WEBSOCKET)

_SEGMENT = r"(?:[A-Za-z0-9._~!$&'()*+,=:@-]|%[0-9A-Fa-f]{2})*"
_UNRESERVED = frozenset(string.ascii_letters + string.digits + "._~-")
_ESCAPED_SEPARATOR = "%(?:2F|5C|3B|3F|23)"
_DECODINGS = 3  # as by a proxy, a server and a framework in turn


def normal_path(path: str) -> str:
    """RFC 3986 section 6.2.2. Raises ValueError, with the reason, for an ambiguous path."""
    if not path.startswith("/"):
        raise ValueError("it does not start with /")
    if "//" in path:
        raise ValueError("it has an empty segment")
    typed = path[1:].split("/")
    segments: list[str] = []
    for segment in typed:
        if segment == "..":
            if not segments:
                raise ValueError("it climbs above the root")
            segments.pop()
        elif segment != ".":
            segments.append(_normal_segment(segment))
    if typed[-1] in (".", ".."):
        segments.append("")
    normal = "/" + "/".join(segments)
    for reading in set(readings(normal)):
        _check_reading(reading)
    return normal


def _check_reading(reading: str) -> None:
    if not reading.isprintable():
        raise ValueError("it has an escaped control character")
    if re.search(r"/[. ]+([/?#]|\Z)", reading):
        raise ValueError("it has a disguised dot segment")
    if re.search("%[uU][0-9A-Fa-f]{4}", reading):
        raise ValueError("it can be read as having a %u escape")
    if reading.startswith("//"):
        raise ValueError("it can be read as naming a host")


def _normal_segment(segment: str) -> str:
    if not re.fullmatch(_SEGMENT, segment):
        raise ValueError("it has a `;`, a `\\`, a broken escape or a character that needs one")
    return re.sub("%(..)", _normal_escape, segment)


def _normal_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character in _UNRESERVED else escape[0].upper()


def readings(path: str) -> list[str]:
    """The path as it is, and then as each sort of server may read it, always in the same order.

    A server may decode it several times and fold lookalikes, such as a full-width solidus. It may
    then take `\\` for `/`, end the path at `?` or `#`, and drop what follows `;` in a segment.
    """
    found = [path]
    for _ in range(_DECODINGS):
        path = _decoded(path)
        found += _parsed(path)
    if _decoded(path) != path:
        raise ValueError("it is escaped too many times over")
    return found


def _decoded(path: str) -> str:
    try:
        # Not NFKC, which would join an accent to the F of `%2F`, and so hide that escape.
        return unicodedata.normalize("NFKD", unquote(path, errors="strict"))
    except UnicodeError:
        raise ValueError("its escapes are not UTF-8") from None


def _parsed(path: str) -> list[str]:
    slashes = (path, path.replace("\\", "/"))
    ends = [each.partition(mark)[0] for each, mark in product(slashes, "?#")]
    whole = [*slashes, *ends]
    return [*whole, *(re.sub(";[^/]*", "", each) if ";" in each else each for each in whole)]


def read_pattern(typed: str) -> str:
    """A pattern as a person types it, in its canonical form."""
    words = typed.split()
    if len(words) != 2 or words[0].upper() not in (*VERBS, "*"):
        raise BadInput(
            f"{shown(typed)} is not a method and a path.",
            f'Write it like "POST /v1/chat/completions", with * or one of {", ".join(VERBS)}.',
        )
    try:
        path = normal_path(words[1])
    except ValueError as error:
        raise BadInput(
            f"{shown(words[1])} cannot be matched: {error}.",
            "Write a plain path, with no host and no query.",
        ) from None
    parts = re.split(f"/|{_ESCAPED_SEPARATOR}", path.removesuffix("/**"))
    if any(part.count("*") > 1 for part in parts):
        raise BadInput(
            f"{shown(typed)} has too many stars.", "Use one * in a segment, or end with /**."
        )
    return f"{words[0].upper()} {path}"


def matches(pattern: str, method: str, path: str) -> bool:
    """`*` stands for text within one segment, and a final `/**` for all that lies below."""
    wanted_method, wanted = pattern.split(" ")
    if method not in (METHODS if wanted_method == "*" else (wanted_method,)):
        return False
    return _matches_path(wanted, path) and ("%" not in path or _in_every_reading(wanted, path))


@lru_cache(maxsize=64)
def _in_every_reading(wanted: str, path: str) -> bool:
    pairs = set(zip(readings(wanted), readings(path), strict=True))
    return all(_matches_path(*pair) for pair in pairs)


def _matches_path(pattern: str, path: str) -> bool:
    wanted, given = pattern.split("/"), path.split("/")
    if wanted[-1] == "**":
        wanted.pop()
        # To many servers `/files/` is `/files`, which is the whole collection.
        if wanted != [""] and not any(given[len(wanted) : len(wanted) + 1]):
            return False
        del given[len(wanted) :]
    return len(wanted) == len(given) and all(map(_matches_segment, wanted, given))


def _matches_segment(wanted: str, given: str) -> bool:
    if "*" not in wanted:
        return given == wanted
    start, *middle, end = wanted.split("*")
    at = len(start)
    for text in middle:  # each star takes at least one character
        if (at := given.find(text, at + 1)) < 0:
            return False
        at += len(text)
    return given.startswith(start) and given.endswith(end) and at < len(given) - len(end)
