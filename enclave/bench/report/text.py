"""Results as text for a terminal, and as Markdown for a page of documentation."""

import re
import textwrap

from attest.base.text import printable
from attest.errors import BadInput
from enclave.bench.report.tables import Table, tables
from enclave.bench.results import Results

BEGIN, END = "<!-- enclave bench: begin -->", "<!-- enclave bench: end -->"
_WIDTH = 100


def terminal(results: Results) -> str:
    """The tables with columns columns, each followed by its notes."""
    blocks = []
    for table in tables(results):
        wrapped = [_indented(note, "  ") for note in table.notes]
        if table.sources and table.rows:
            wrapped += [_indented("- {}. {}.".format(*row), "    ") for row in table.sources.rows]
        blocks.append("\n".join([table.title, *aligned(table), *wrapped]))
    return "\n\n".join(blocks)


def _indented(text: str, later_lines: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent=later_lines)


def aligned(table: Table) -> list[str]:
    """The table's lines, with words to the left of their columns and numbers to the right."""
    lines = [table.head, *table.rows] if table.has_head else table.rows
    size = len(table.head)
    cells = [line if len(line) == size else line[:-1] for line in lines]
    widths = [
        max((len(line[n]) for line in cells if n < len(line)), default=0) for n in range(size)
    ]
    shown = []
    for line, columns in zip(lines, cells, strict=True):
        padded = (
            cell.ljust(widths[n]) if n < table.words else cell.rjust(widths[n])
            for n, cell in enumerate(columns)
        )
        shown.append("  ".join(["", *padded, *line[len(columns) :]]).rstrip())
    return shown


def markdown(results: Results) -> str:
    """The tables between two markers, by which a later benchmark finds and replaces them."""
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
    """`page` with `block` in place of what lay between the markers."""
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
