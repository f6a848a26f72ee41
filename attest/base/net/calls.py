"""Paths in one spelling, and the "METHOD /path" patterns that allow them.

The relay matches and forwards that one spelling. What servers read in different ways is refused.
"""

import re
import string
import unicodedata
from urllib.parse import unquote

from attest.base.documents import shown
from attest.errors import BadInput

# Not TRACE, which echoes the request, nor CONNECT.
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_SEGMENT = r"(?:[A-Za-z0-9._~!$&'()*+,=:@-]|%[0-9A-Fa-f]{2})*"
_UNRESERVED = frozenset(string.ascii_letters + string.digits + "._~-")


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
    return "/" + "/".join(segments)


def _normal_segment(segment: str) -> str:
    if not re.fullmatch(_SEGMENT, segment):
        raise ValueError("it has a `;`, a `\\`, a broken escape or a character that needs one")
    try:
        # Some servers fold lookalikes, so that a full-width solidus becomes a slash.
        meant = unicodedata.normalize("NFKC", unquote(segment, errors="strict"))
    except UnicodeError:
        raise ValueError("its escapes are not UTF-8") from None
    if not meant.isprintable() or re.search(r"[/\\%;?#]", meant):
        raise ValueError("it has an escaped separator, percent sign or control character")
    if meant and not meant.strip(". "):
        raise ValueError("it has a disguised dot segment")
    return re.sub("%(..)", _normal_escape, segment)


def _normal_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character in _UNRESERVED else escape[0].upper()


def read_pattern(typed: str) -> str:
    """A pattern as a person types it, in its canonical form."""
    words = typed.split()
    if len(words) != 2 or words[0].upper() not in (*METHODS, "*"):
        raise BadInput(
            f"{shown(typed)} is not a method and a path.",
            f'Write it like "POST /v1/chat/completions", with * or one of {", ".join(METHODS)}.',
        )
    try:
        path = normal_path(words[1])
    except ValueError as error:
        raise BadInput(
            f"{shown(words[1])} cannot be matched: {error}.",
            "Write a plain path, with no host and no query.",
        ) from None
    if any(segment.count("*") > 1 for segment in path.removesuffix("/**").split("/")):
        raise BadInput(
            f"{shown(typed)} has too many stars.", "Use one * in a segment, or end with /**."
        )
    return f"{words[0].upper()} {path}"


def matches(pattern: str, method: str, path: str) -> bool:
    """`*` stands for text within one segment, and a final `/**` for all that lies below."""
    wanted_method, wanted_path = pattern.split(" ")
    if method not in METHODS or wanted_method not in (method, "*"):
        return False
    wanted, given = wanted_path.split("/"), path.split("/")
    if wanted[-1] == "**":
        wanted.pop()
        # To many servers `/files/` is `/files`, which is the whole collection.
        if wanted != [""] and not any(given[len(wanted) :]):
            return False
        del given[len(wanted) :]
    return len(wanted) == len(given) and all(map(_matches_segment, wanted, given))


def _matches_segment(wanted: str, given: str) -> bool:
    start, star, end = wanted.partition("*")
    if not star:
        return given == wanted
    return len(given) >= len(wanted) and given.startswith(start) and given.endswith(end)
