"""JSON bodies that the relay and the upstream cannot read differently.

Parsers disagree on which of two equal keys counts, and on whether `Model` is `model`. So no object
may repeat a key, and an object that a decision rests on may hold only the keys that we list.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import msgspec

from attest.base.documents import shown
from attest.base.net.meaning_keys import NAME_PATTERN
from attest.errors import Refused
from attest.relay.screening import Screened, ambiguous

MAX_VALUES = 250_000  # in one body; each takes far more room parsed than written
MAX_COUNT = 1 << 30

Object = dict[str, Any]
Edits = Mapping[tuple[str, ...], object]  # new values, by the keys that lead to each

_JSON_TYPE = re.compile(r'application/json\s*(;\s*charset="?utf-8"?)?', re.IGNORECASE)
_STRING = re.compile(rb'"[^"]*+"?')  # once its escaped quotes are gone
_NAME = re.compile(NAME_PATTERN)


def unmetered(what: str, remedy: str = "Leave it out.") -> Refused:
    """The refusal of something whose model or cost the relay cannot know beforehand."""
    return Refused("unmetered-call", f"The relay cannot meter {what}.", remedy)


def header_values(request: Screened, name: str) -> list[str]:
    """The values of a header, under any spelling that a server could take for `name`."""
    return [value for each, value in request.headers if each.lower().replace("_", "-") == name]


def require_uncompressed(request: Screened) -> None:
    """The relay unpacks nothing, so it could not tell what such a body says."""
    if any(value.lower() != "identity" for value in header_values(request, "content-encoding")):
        raise ambiguous("its body is compressed")


def read_object(request: Screened, body: bytes) -> Object:
    """The one JSON object that the body is, to any parser."""
    require_uncompressed(request)
    types = header_values(request, "content-type")
    if len(types) > 1 or not all(map(_JSON_TYPE.fullmatch, types)):
        raise ambiguous("its Content-Type is not application/json, in UTF-8")
    document = read_json(body)
    if not isinstance(document, dict):
        raise ambiguous("its body is a batch, or no JSON object")
    return document


def read_json(body: bytes) -> object:
    """RFC 8259 and no more: UTF-8 with no byte-order mark, no NaN, and no repeated key."""
    if len(body) > MAX_VALUES and _count_values(body) > MAX_VALUES:
        raise _too_complex(f"has over {MAX_VALUES:,} values")
    try:
        return _DECODER.decode(body.decode())
    except RecursionError:
        raise _too_complex("is nested too deeply") from None
    except ValueError:
        raise ambiguous("its body is not plain JSON in UTF-8") from None


def require_no_repeats(body: bytes) -> None:
    """For a body that does not claim to be JSON. Many servers read it as that regardless."""
    try:
        _DECODER.raw_decode(body.decode(errors="replace").lstrip("\ufeff \t\r\n"))
    except RecursionError:
        raise _too_complex("is nested too deeply") from None
    except ValueError:
        pass


def edited(body: bytes, edits: Edits) -> bytes:
    """A body that `read_object` accepted, with these values set. The others keep their bytes."""
    try:
        for keys, value in edits.items():
            body = _with_value(body, keys, value)
    except RecursionError:
        raise _too_complex("is nested too deeply") from None
    except ValueError:  # Python's own parser lets half of a surrogate pair pass
        raise ambiguous("its body is not plain JSON in UTF-8") from None
    return body


def _with_value(text: bytes | msgspec.Raw, keys: tuple[str, ...], value: object) -> bytes:
    if not keys:
        return msgspec.json.encode(value)
    members = _MEMBERS.decode(text) or {}
    members[keys[0]] = msgspec.Raw(_with_value(members.get(keys[0], b"null"), keys[1:], value))
    return msgspec.json.encode(members)


def words(text: str) -> frozenset[str]:
    """A set of keys, written with spaces between them."""
    return frozenset(text.split())


def with_keys(value: object, known: Collection[str], what: str) -> Object:
    """`value`, if it is an object with only `known` keys. Null counts as an empty one."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ambiguous(f"{what} is not an object")
    for key in value:
        if key not in known:
            if _folded(key) in map(_folded, known):
                raise ambiguous(f"{what} has {shown(key)}, which is another key's spelling")
            raise unmetered(f"a call with {shown(key)} in {what}")
    return value


def field(holder: Object, key: str) -> Any:
    """One value of an object whose other keys are free, unless one could be taken for `key`."""
    if any(other != key and _folded(other) == _folded(key) for other in holder):
        raise ambiguous(f"it spells `{key}` in another way")
    return holder.get(key)


def objects(holder: Object, key: str) -> list[Object]:
    """A list of objects, which may be left out."""
    items = [] if holder.get(key) is None else holder[key]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ambiguous(f"`{key}` is not a list of objects")
    return items


def count(holder: Object, *keys: str) -> int | None:
    """The largest of these whole numbers. To some servers, 0 and -1 mean "no limit"."""
    found = [(key, holder[key]) for key in keys if holder.get(key) is not None]
    for key, value in found:
        if type(value) is not int or not 0 < value <= MAX_COUNT:
            raise ambiguous(f"`{key}` is not a whole number from 1 to {MAX_COUNT:,}")
    return max((value for _, value in found), default=None)


def switch(holder: Object, key: str) -> bool:
    """A Boolean. Servers differ on whether "false" or 1 is true."""
    if not isinstance(value := holder.get(key), bool | None):
        raise ambiguous(f"`{key}` is neither true nor false")
    return bool(value)


def name(value: object, what: str) -> str:
    """The name of a model or a tool, which records can hold as it is."""
    if not (isinstance(value, str) and _NAME.fullmatch(value)):
        raise ambiguous(f"it does not name its {what} plainly")
    return value


def _folded(key: str) -> str:
    """As the most lenient parsers compare keys: by their letters alone, in any case."""
    return "".join(filter(str.isalnum, key[:256].partition("\0")[0].upper().casefold()))


def _count_values(body: bytes) -> int:
    def separators(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if (most := separators(body)) <= MAX_VALUES:
        return most
    # Those in strings do not count. A body with more strings than this is over the limit anyway.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    return separators(_STRING.sub(b"", unescaped, 2 * MAX_VALUES))


def _too_complex(why: str) -> Refused:
    return Refused("body-too-large", f"The request's JSON {why}.", "Send less in one call.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Object:
    if len(made := dict(pairs)) != len(pairs):
        raise ambiguous("an object in its body repeats a key")
    return made


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _not_json(text)


def _not_json(text: str) -> NoReturn:
    raise ValueError(text)


_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_not_json
)
