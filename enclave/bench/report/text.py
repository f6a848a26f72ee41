"""For a terminal, and for a page of documentation."""

import re
import textwrap

from attest.base.text import printable
from attest.errors import BadInput
from enclave.bench.model import SOURCES
from enclave.bench.report.tables import MODELLED, Table, tables
from enclave.bench.results import Results

__all__ = ["markdown", "terminal", "with_block_replaced"]

BEGIN, END = "<!-- enclave bench: begin -->", "<!-- enclave bench: end -->"
_WIDTH = 100


def terminal(results: Results) -> str:
    blocks = []
    for table in tables(results):
        notes = list(table.notes)
        if table.title == MODELLED and table.rows:
            notes += [f"- {constant}. {source}." for constant, source in SOURCES]
        wrapped = (
            textwrap.fill(
                note,
                _WIDTH,
                initial_indent="  ",
                subsequent_indent="  " * (1 + note.startswith("-")),
            )
            for note in notes
        )
        blocks.append("\n".join([table.title, *_aligned(table), *wrapped]))
    return "\n\n".join(blocks)


def _aligned(table: Table) -> list[str]:
    lines = [table.head, *table.rows] if table.rows and any(table.head) else table.rows
    size = len(table.head)
    cells = [line if len(line) == size else line[:-1] for line in lines]
    widths = [
        max((len(line[n]) for line in cells if n < len(line)), default=0) for n in range(size)
    ]
    shown = []
    for line, aligned in zip(lines, cells, strict=True):
        padded = (
            cell.ljust(widths[n]) if n < table.words else cell.rjust(widths[n])
            for n, cell in enumerate(aligned)
        )
        shown.append("  ".join(["", *padded, *line[len(aligned) :]]).rstrip())
    return shown


def markdown(results: Results) -> str:
    blocks = []
    for table in tables(results):
        size = len(table.head)
        rule = "|" + "|".join("---" if n < table.words else "--:" for n in range(size)) + "|"
        head, *body = (
            "| " + " | ".join([*map(_escaped, line), *[""] * (size - len(line))]) + " |"
            for line in (table.head, *table.rows)
        )
        blocks += [f"### {table.title}", *(["\n".join([head, rule, *body])] if body else [])]
        blocks += [
            textwrap.fill(_escaped(note), _WIDTH, break_on_hyphens=False) for note in table.notes
        ]
    return "\n\n".join([BEGIN, *blocks, END])


def with_block_replaced(page: str, block: str) -> str:
    before, _, rest = page.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BadInput(
            "The Markdown file has no place for the figures.",
            f"Put the lines {BEGIN} and {END} in it, or name a new file.",
        )
    return before + block + after


def _escaped(text: str) -> str:
    return re.sub(r"([\\|`*_<>\[\]&])", r"\\\1", printable(" ".join(text.split())))
