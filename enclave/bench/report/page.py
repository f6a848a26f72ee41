"""The results as one HTML page."""

from collections.abc import Sequence

from enclave.base.pages import document, escape
from enclave.bench.model import SOURCES
from enclave.bench.report.charts import measure_chart, phase_chart
from enclave.bench.report.tables import MEASURED, MODELLED, PHASES, Table, tables
from enclave.bench.results import Results

__all__ = ["page"]

_STYLE = """
tr.first { border-top: 1px solid #dde2e8 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr));
          gap: 12px; margin-bottom: 1rem }
svg { width: 100%; height: auto; box-sizing: border-box;
      border: 1px solid #dde2e8; border-radius: 6px }
.modelled { border: 2px dashed #c98a00; border-radius: 8px; padding: 0 1rem .6rem; margin: 2rem 0 }
.modelled h2 { margin-top: 1rem }
"""


def page(results: Results) -> str:
    title = f"What the enclave costs: {results.agent or 'the built-in suite'}"
    sgx = any(row.on == "gramine-sgx" and row.samples for row in results.rows)
    lead = "Only gramine-sgx is a TEE." if sgx else "No TEE was measured."
    lead += " A quick run: small workloads and few rounds." if results.quick else ""
    sections = (_section(table, results) for table in tables(results))
    return document(title, _STYLE, [f"<h1>{escape(title)}</h1>\n<p>{lead}</p>", *sections])


def _section(table: Table, results: Results) -> str:
    parts = [f"<h2>{escape(table.title)}</h2>"]
    if table.title == MEASURED:
        measures = dict.fromkeys(row.measure for row in results.rows if row.samples)
        charts = (measure_chart(m, [r for r in results.rows if r.measure == m]) for m in measures)
        parts.append(f'<div class="charts">{"".join(charts)}</div>')
    elif table.title == PHASES:
        parts.append(phase_chart([row for row in results.rows if row.phases]))
    parts += [_table(table), *(f"<p>{escape(note)}</p>" for note in table.notes)]
    if table.title == MODELLED and table.rows:
        parts.append(_table(Table("", ["Constant", "Source"], SOURCES, words=2)))
    kind = ' class="modelled"' if table.title == MODELLED else ""
    return "\n".join([f"<section{kind}>", *parts, "</section>"])


def _table(table: Table) -> str:
    head = [_line(table, table.head, "th")] if table.rows and any(table.head) else []
    lines = "\n".join([*head, *(_line(table, row, "td") for row in table.rows)])
    return f'<div class="scroll"><table>\n{lines}\n</table></div>'


def _line(table: Table, line: Sequence[str], tag: str) -> str:
    cells = []
    for number, text in enumerate(line):
        span = len(table.head) - number if number == len(line) - 1 else 1
        kinds = ["number"] * (number >= table.words and span == 1)
        kinds += ["bad"] * text.startswith(("FAILED", "MISSED"))
        cells.append(f'<{tag} class="{" ".join(kinds)}" colspan="{span}">{escape(text)}</{tag}>')
    first = ' class="first"' if line[0] and tag == "td" else ""
    return f"<tr{first}>{''.join(cells)}</tr>"
