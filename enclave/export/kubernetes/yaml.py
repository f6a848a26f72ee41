"""Writes YAML in which every string is quoted.

The libraries leave bare whatever *they* would read back as a string. Kubernetes reads with other
rules, to which `y`, `1e3` and `0o7` are no strings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

_BARE_KEY = re.compile(r"(?!(?i:no|on|yes|off|null|true|false)$)[a-z][A-Za-z0-9./-]+")


def documents(values: Iterable[Mapping[str, object]]) -> str:
    """Return a YAML document for each value. A key whose value is None is left out."""
    return "".join("\n".join(["---", *_lines(value), ""]) for value in values)


def _lines(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            head = key if _BARE_KEY.fullmatch(key) else _scalar(key)
            if inner and isinstance(inner, dict | list):
                yield f"{head}:"
                yield from (f"  {line}" for line in _lines(inner))
            elif inner is not None:
                yield f"{head}: {_scalar(inner)}"
    elif isinstance(value, list) and value:
        for item in value:
            for number, line in enumerate(_lines(item)):
                yield f"{' ' if number else '-'} {line}"
    else:
        yield _scalar(value)


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'[^ -~]|["\\]', _escape, value) + '"'
    if isinstance(value, int) or value in ({}, []):
        return str(value).lower()
    raise TypeError(f"{type(value).__name__} has no place in an object")


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}" if found[0] in '"\\' else f"\\U{ord(found[0]):08x}"
