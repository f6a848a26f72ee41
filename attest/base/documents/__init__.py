"""TOML files that people type: read as editors save them, with every mistake reported at once.

A format is declared once, as nested shapes, which both read a file and give its JSON Schema:

    SHAPE = Table({"name": Key(text(), "What it is called.", required=True),
                   "wait": Key(DURATION, "How long to wait.", default=60.0)})

    top = Place(path)
    values = SHAPE.read(load_toml(path, limit, "the policy"), top)
    ...                     # checks that span keys call (top / "name").fault(cause, remedy)
    top.raise_faults()

A faulty value reads as None, so that those further checks can still run on the rest.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from attest.base.documents.syntax import bounded_loads as bounded_loads
from attest.base.documents.syntax import load_toml as load_toml
from attest.base.documents.syntax import parse_toml as parse_toml
from attest.errors import BadInput

MAX_FAULTS_SHOWN = 50
MAX_TEXT = 4096

Schema = dict[str, Any]
_Faults = dict[str, list[str]]  # by key
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def shown(value: object) -> str:
    """A user's value, made short and inert enough for a message."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "This number"  # Python refuses to print the largest ones
    written = repr(value)
    return written if len(written) <= 80 else f"{written[:77]}..."


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Suggest the closest known word. If none is close, say `otherwise` or list them all."""
    import difflib

    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower()[:80], names, n=1):
        return f"Did you mean `{names[close[0]]}`?"
    return otherwise or f"Use one of: {', '.join(names.values())}."


class Place:
    """A position in a file, at which faults are noted. `place / "key" / 0` is one further in."""

    def __init__(self, source: Path | str, key: str = "", faults: _Faults | None = None) -> None:
        self.source = source
        self.key = key
        self._faults = {} if faults is None else faults

    def __truediv__(self, step: str | int) -> "Place":
        if isinstance(step, int):
            key = f"{self.key}#{step + 1}"
        else:
            name = step if re.fullmatch(r"[\w-]{1,80}", step) else shown(step)
            key = f"{self.key}.{name}" if self.key else name
        return Place(self.source, key, self._faults)

    def fault(self, cause: str, remedy: str = "") -> None:
        line = f"{self.source}: {self.key}: {cause} {remedy}".rstrip()
        self._faults.setdefault(self.key, []).append(line)

    @property
    def faulty(self) -> bool:
        """Tells a value that was wrong from one that was left out: both read as None."""
        return self.key in self._faults

    def raise_faults(self) -> None:
        """Raise all that was noted anywhere in the file, one fault a line."""
        lines = [line for noted in self._faults.values() for line in noted]
        if (more := len(lines) - MAX_FAULTS_SHOWN) > 0:
            lines[MAX_FAULTS_SHOWN:] = [f"{self.source}: and {more} more."]
        if lines:
            raise BadInput("\n".join(lines))


class Shape(Protocol):
    """A rule for one value of a document."""

    def read(self, value: object, place: Place) -> Any:
        """Return the value in its canonical form, or note a fault and return None."""

    def schema(self) -> Schema:
        """The JSON Schema of the values that `read` accepts."""


def _wrong_kind(value: object, wanted: str, place: Place, remedy: str = "") -> None:
    found = _KINDS.get(type(value), "a date or time")
    place.fault(f"Expected {wanted}, but found {found}.", remedy)


class Scalar:
    """A value of one of the TOML `kinds`, which `parse` converts or rejects with BadInput."""

    def __init__(
        self, kinds: tuple[type, ...], parse: Callable[[Any], object], schema: Schema
    ) -> None:
        self._kinds, self._parse, self._schema = kinds, parse, schema

    def read(self, value: object, place: Place) -> Any:
        if type(value) not in self._kinds:
            remedy = ""
            if isinstance(value, str):
                remedy = "Write it without quotes."
            elif str in self._kinds and not isinstance(value, list | dict):
                remedy = "Put it in quotes."
            _wrong_kind(value, _KINDS.get(self._kinds[0], "a date or time"), place, remedy)
            return None
        try:
            return self._parse(value)
        except BadInput as problem:
            place.fault(problem.cause, problem.remedy)
            return None

    def schema(self) -> Schema:
        return self._schema


def text(
    parse: Callable[[str], object] = str,
    *,
    pattern: str = "",
    remedy: str = "",
    limit: int = MAX_TEXT,
    private: bool = False,
) -> Scalar:
    """Text that matches all of `pattern` (else `remedy` is shown), and then passes `parse`.

    `private` keeps a mismatch out of the message, for keys that invite a secret by mistake.
    """

    def check(value: str) -> object:
        if len(value) > limit:
            raise BadInput(f"This is longer than {limit:,} characters.", "Shorten it.")
        if "\0" in value:
            raise BadInput("This holds a NUL character.", "Remove it.")
        if pattern and not re.fullmatch(pattern, value):
            raise BadInput(f"{'This' if private else shown(value)} cannot be used here.", remedy)
        return parse(value)

    schema = {"type": "string", "maxLength": limit}
    return Scalar((str,), check, schema | ({"pattern": f"^(?:{pattern})$"} if pattern else {}))


def choice(*words: str) -> Scalar:
    """Text that is one of `words`."""

    def check(value: str) -> str:
        if value not in words:
            raise BadInput(f"{shown(value)} is not a choice.", did_you_mean(value, words))
        return value

    return Scalar((str,), check, {"enum": list(words)})


def number(least: float, most: float, *, whole: bool = True) -> Scalar:
    """A number from `least` to `most`, inclusive."""

    def check(value: float) -> float:
        if not least <= value <= most:
            raise BadInput(f"{shown(value)} is out of range.", f"Use {least} to {most}.")
        return value if whole else float(value)

    schema = {"type": "integer" if whole else "number", "minimum": least, "maximum": most}
    return Scalar((int,) if whole else (float, int), check, schema)


BOOLEAN = Scalar((bool,), bool, {"type": "boolean"})


class Key(NamedTuple):
    """One key of a `Table`. `description` goes into the schema, and into errors."""

    shape: Shape
    description: str
    required: bool = False
    default: object = None  # as the file would have it; it is read like any other value


class Table:
    """Known keys only. Reads as a dict of them all, with None for one absent or faulty."""

    def __init__(self, keys: Mapping[str, Key]) -> None:
        self.keys = keys

    def read(self, value: object, place: Place) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(self.keys)
        if not isinstance(value, dict):
            _wrong_kind(value, "a table", place, f"Its keys are: {', '.join(self.keys)}.")
            return values
        for name in value:
            if name not in self.keys:
                (place / name).fault("Unknown key.", self._advice(name))
        for name, key in self.keys.items():
            if (given := value.get(name, key.default)) is not None:
                values[name] = key.shape.read(given, place / name)
            elif key.required:
                (place / name).fault("This is missing.", key.description)
        return values

    def _advice(self, unknown: str) -> str:
        for name, key in self.keys.items():
            if isinstance(key.shape, Table) and unknown in key.shape.keys:
                return f"It belongs under [{name}]."
        return did_you_mean(unknown, self.keys)

    def schema(self) -> Schema:
        properties = {
            name: {"description": key.description, **key.shape.schema()}
            | ({} if key.default is None else {"default": key.default})
            for name, key in self.keys.items()
        }
        required = [name for name, key in self.keys.items() if key.required]
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return schema | ({"required": required} if required else {})


class ListOf:
    """Reads as a tuple. Faulty items keep their positions, so that places stay right."""

    def __init__(self, item: Shape, limit: int) -> None:
        self.item, self._limit = item, limit

    def read(self, value: object, place: Place) -> tuple[Any, ...]:
        if not isinstance(value, list):
            remedy = "Put it in square brackets."
            if isinstance(self.item, Table):
                remedy = f"Start each entry with [[{place.key}]], in double brackets."
            _wrong_kind(value, "a list", place, remedy)
            return ()
        if len(value) > self._limit:
            place.fault(f"This has {len(value):,} entries.", f"The limit is {self._limit:,}.")
            return ()
        return tuple(self.item.read(item, place / index) for index, item in enumerate(value))

    def schema(self) -> Schema:
        return {"type": "array", "items": self.item.schema(), "maxItems": self._limit}


class MapOf:
    """A table whose keys the user chooses. Entries with a faulty key are left out."""

    def __init__(self, key: Shape, item: Shape, limit: int) -> None:
        self._key, self._item, self._limit = key, item, limit

    def read(self, value: object, place: Place) -> dict[Any, Any]:
        if not isinstance(value, dict):
            _wrong_kind(value, "a table", place, "Write it as { key = value }.")
            return {}
        if len(value) > self._limit:
            place.fault(f"This has {len(value):,} entries.", f"The limit is {self._limit:,}.")
            return {}
        entries: dict[Any, Any] = {}
        for name, item in value.items():
            key = self._key.read(name, place / name)
            if key is not None and key in entries:
                (place / name).fault("This repeats an earlier key.", "Keep one of them.")
            entries[key] = self._item.read(item, place / name)
        entries.pop(None, None)
        return entries

    def schema(self) -> Schema:
        return {
            "type": "object",
            "propertyNames": self._key.schema(),
            "additionalProperties": self._item.schema(),
            "maxProperties": self._limit,
        }


# JSON Schema's patterns have no flag for ignoring case, so these spell both cases out.
_AMOUNT = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_SIZE = rf"\s*({_AMOUNT})\s*(?:([KkMmGgTt])[Ii]?)?[Bb]?\s*"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_TIME_UNIT = re.sub(
    "[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", "|".join(sorted(_SECONDS)[::-1])
)
_DURATION_PART = rf"({_AMOUNT})\s*({_TIME_UNIT})\s*"
_DURATION = rf"\s*(?:{_DURATION_PART})+"
_MAX_AMOUNT = 64  # characters
MAX_SIZE = 1 << 50
MAX_DURATION = 3650 * 86400


def parse_size(value: str | int) -> int:
    """Bytes. As in Docker, every spelling of a unit is a power of 1024."""
    if isinstance(value, int):
        size = value
    elif len(value) <= _MAX_AMOUNT and (match := re.fullmatch(_SIZE, value)):
        size = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    else:
        raise BadInput(f"{shown(value)} is not a size.", 'Write it like "512MiB" or "1.5GiB".')
    if not 0 < size <= MAX_SIZE:
        raise BadInput(f"{shown(value)} is out of range.", "Use more than 0, up to 1024TiB.")
    return size


def parse_duration(
    value: str | float, *, unit_optional: bool = False, allow_zero: bool = False
) -> float:
    """Seconds, from a number of them or from text such as "90s", "10 min" or "1h30m".

    With `unit_optional`, the text "90" means seconds too, as it must on a command line.
    """
    seconds = value
    if isinstance(value, str):
        with suppress(ValueError):
            if unit_optional or (allow_zero and float(value) == 0):
                seconds = float(value)
    if isinstance(seconds, str):
        if len(seconds) > _MAX_AMOUNT or not re.fullmatch(_DURATION, seconds):
            raise BadInput(
                f"{shown(value)} is not a duration.", 'Write it like "90s", "10m" or "1h30m".'
            )
        parts = re.findall(_DURATION_PART, seconds)
        seconds = sum(float(amount) * _SECONDS[unit.lower()] for amount, unit in parts)
    if not (0 < seconds <= MAX_DURATION or (allow_zero and seconds == 0)):
        least = "0 or more" if allow_zero else "more than 0"
        raise BadInput(f"{shown(value)} is out of range.", f"Use {least}, up to 3650d.")
    return float(seconds)


def _amount_schema(kind: str, pattern: str, most: int) -> Schema:
    bounds = {"maxLength": _MAX_AMOUNT, "exclusiveMinimum": 0, "maximum": most}
    return {"type": ["string", kind], "pattern": f"^{pattern}$", **bounds}


SIZE = Scalar((str, int), parse_size, _amount_schema("integer", _SIZE, MAX_SIZE))
DURATION = Scalar(
    (str, int, float), parse_duration, _amount_schema("number", _DURATION, MAX_DURATION)
)
