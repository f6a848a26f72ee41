"""What a value must look like. Each shape both reads a value and gives its JSON Schema."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from attest.base.documents.faults import Place, did_you_mean, shown
from attest.errors import BadInput

MAX_TEXT = 4096

Schema = dict[str, Any]


class Shape(Protocol):
    """A rule for one value of a document."""

    def read(self, value: object, place: Place) -> Any:
        """Return the value in its canonical form, or note a fault and return None."""

    def schema(self) -> Schema:
        """The JSON Schema of the values that `read` accepts."""


_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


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
