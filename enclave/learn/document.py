"""Makes changes in a manifest's text, and keeps its comments, order and layout. No I/O.

The text is cut at each top-level table. A change parses and rewrites one such section alone,
because tomlkit would move the entries of an array of tables together.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from attest.base.documents.syntax import bounded_loads
from enclave.events.report import one_line
from enclave.learn.changes import Change

_HEADER = re.compile(r"""[ \t]*\[\[?\s*["']?(\w+)["']?\s*(\.?)""")
_ORDER = ("", "agent", "files", "network", "secrets", "limits")
_WIDTH = 100


class _Section:
    """`name` is empty for what precedes the first table. `rest` is the comments that follow."""

    def __init__(self, name: str, text: str) -> None:
        lines = text.splitlines(keepends=True) if text else []
        end = len(lines)
        while end and lines[end - 1].lstrip(" \t")[:1] in ("#", "\n"):
            end -= 1
        if not _parses("".join(lines[:end])):  # those lines end a string
            end = len(lines)
        self.name, self.body, self.rest = name, "".join(lines[:end]), "".join(lines[end:])

    @property
    def values(self) -> dict[str, Any]:
        return bounded_loads(self.body)


def changed(text: str, changes: Iterable[Change]) -> str:
    """`text`, a valid manifest with plain line ends, with these changes made."""
    sections = _sections(text if text.endswith("\n") else f"{text}\n")
    for change in changes:
        table = str(change.where[0])
        if change.action == "entry" and table not in sections[0].values:
            comment = "" if "why" in _entry(change) else _comment(change.why)
            lines = "".join(f"{key} = {as_toml(value)}\n" for key, value in _entry(change).items())
            _insert(sections, _Section(table, f"[[{table}]]\n{comment}{lines}"))
        else:
            _edit(*_find(sections, change.where), change)
    return "".join(each.body + each.rest for each in sections)


def as_toml(value: object) -> str:
    """A value on one line, in printable characters alone."""
    if isinstance(value, str):
        return '"' + "".join(map(_character, value)) + '"'
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(as_toml, value))}]"
    return str(value).lower()


def _character(character: str) -> str:
    if character in '"\\':
        return f"\\{character}"
    code = ord(character)
    return (
        character
        if character.isprintable()
        else f"\\U{code:08x}"
        if code >> 16
        else f"\\u{code:04x}"
    )


def _entry(change: Change) -> Mapping[str, object]:
    assert isinstance(change.value, Mapping)  # noqa: S101 (for the type checker)
    return change.value


def _comment(why: str) -> str:
    lines = textwrap.wrap(
        one_line(f"{why[:1].upper()}{why[1:]}."), _WIDTH - 2, break_on_hyphens=False
    )
    return "".join(f"# {line}\n" for line in lines)


def _parses(text: str) -> bool:
    with suppress(ValueError):
        bounded_loads(text)
        return True
    return False


def _sections(text: str) -> list[_Section]:
    sections, name, lines = [], "", list[str]()
    for line in re.findall(r".*\n", text):
        header = _HEADER.match(line)
        is_below = header and header[2] and header[1] == name
        if header and not is_below and _parses("".join(lines)):  # and so is in no string or array
            sections.append(_Section(name, "".join(lines)))
            name, lines = header[1], []
        lines.append(line)
    return [*sections, _Section(name, "".join(lines))]


def _insert(sections: list[_Section], new: _Section) -> None:
    """After its own kind, or the kinds that usually come before, and before what heads the next."""
    earlier = _ORDER[: _ORDER.index(new.name) + 1]
    names = [each.name for each in sections]
    last = next(name for name in reversed(earlier) if name in names)
    at = len(names) - names[::-1].index(last)
    before = sections[at - 1]
    own, gap, others = before.rest.rpartition("\n\n")
    if at == len(sections):
        before.rest += "\n"
    elif gap:
        before.rest, new.rest = own + gap, f"\n{others}"
    else:
        before.rest, new.rest = "\n", "\n" + before.rest.removeprefix("\n")
    sections.insert(at, new)


def _find(sections: list[_Section], where: Sequence[str | int]) -> tuple[_Section, list[str | int]]:
    """The section that holds this place, or should, and the keys that lead there in it."""
    table, keys = str(where[0]), list(where)
    holding = [each for each in sections if table in each.values]
    if not holding:
        _insert(sections, new := _Section(table, f"[{table}]\n"))
        return new, keys
    if len(where) > 1 and isinstance(number := where[1], int) and holding[0].name:
        entries = [each for each in holding if isinstance(each.values[table], list)]
        return entries[number], [table, 0, *where[2:]]
    with_key = [each for each in holding if len(where) > 1 and where[1] in each.values[table]]
    own = [each for each in holding if not re.match(r"[^\]\n]*\.", each.body)]
    return (*with_key, *own, *holding)[0], keys


def _edit(section: _Section, keys: list[str | int], change: Change) -> None:
    document = tomlkit.parse(section.body)
    parent: Any = document
    is_inline = False
    for key in keys[:-1]:
        if isinstance(key, str) and key not in parent:
            parent[key] = tomlkit.inline_table() if is_inline else tomlkit.table()
        parent = parent[key]
        is_inline |= isinstance(parent, InlineTable)
    last, value = keys[-1], tomlkit.value(as_toml(change.value))
    if change.action == "set":
        parent[last] = value
    elif last in parent:
        parent[last].append(value)
    else:
        parent[last] = tomlkit.value(as_toml([change.value]))
    item = parent.item(last) if hasattr(parent, "item") else None
    if item is not None and not is_inline and change.action != "entry":
        earlier = item.trivia.comment.lstrip("# ")
        item.comment("; ".join(filter(None, (earlier, one_line(change.why)))))
        item.trivia.comment_ws = "  "
    section.body = document.as_string()
