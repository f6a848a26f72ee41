"""Results with bar charts: one SVG of start-up, or the whole report as an HTML page."""

from collections.abc import Mapping, Sequence

import msgspec

from attest.errors import BadInput
from enclave.base.pages import render
from enclave.bench.report.tables import MEASURED, PHASES, figure, tables, times
from enclave.bench.results import Results, Row
from enclave.bench.suite import START_UP, WHOLE_RUN

_OURS, _PEER = "#0b6bcb", "#a3adb8"
_PHASE_COLOURS = ("#a3adb8", "#0072b2", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#56b4e9")
_MARGIN, _CHARACTER_WIDTH = 14, 7
_HEADLINE_TARGETS = {
    "resident": "sim, resident runner",
    "pool": "sim, pool *",
    "pool-gramine": "gramine-direct, pool *",
}


class _Bar(msgspec.Struct, frozen=True):
    label: str
    parts: Sequence[tuple[float, str]]  # lengths and colours, laid end to end
    remark: str

    @property
    def length(self) -> float:
        return sum(length for length, _ in self.parts)


class _Chart(msgspec.Struct, frozen=True):
    title: str
    bars: Sequence[_Bar]
    width: int
    left: int  # where the bars begin
    legend: Mapping[str, str] = {}
    notes: Sequence[str] = ()

    @property
    def scale(self) -> float:
        remarks = _CHARACTER_WIDTH * max(len(bar.remark) for bar in self.bars)
        room = max(self.width - self.left - _MARGIN - remarks, 1)
        return room / (max(bar.length for bar in self.bars) or 1)


def page(results: Results) -> str:
    """The HTML report: every table, with charts of the measures and of a run's phases."""
    bars: dict[str, list[_Bar]] = {}
    for row in results.rows:
        if row.samples:
            bars.setdefault(row.measure, []).append(_bar(row, row.on))
    charts = {MEASURED: [_Chart(measure, bars[measure], 470, 108) for measure in bars]}
    if split := [row for row in results.rows if row.phases]:
        colours = dict(zip(split[0].phases, _PHASE_COLOURS, strict=False))
        steps = []
        for row in split:
            parts = [(row.phases.get(name, 0), colour) for name, colour in colours.items()]
            steps.append(_Bar(row.on, parts, f"{figure(sum(row.phases.values()))} ms"))
        charts[PHASES] = [_Chart("One run, step by step", steps, 956, 108, legend=colours)]
    template = "bench/report/templates/report.html"
    return render(template, results=results, tables=tables(results), charts=charts)


def headline(results: Results) -> str:
    """An SVG of start-up, in every way that was measured."""
    bars = [_bar(r, r.on) for r in results.rows if r.samples and r.measure in (START_UP, WHOLE_RUN)]
    warm = [r for r in results.targets if r.samples and r.measure in _HEADLINE_TARGETS]
    bars += [_bar(row, _HEADLINE_TARGETS[row.measure]) for row in warm]
    if not bars:
        raise BadInput("The chart shows start-up, which was not measured.", "Measure start-up.")
    notes = ["Blue runs attest with a TPM and an SGX quote, and receive their secrets."]
    if not results.has_tee:
        notes = ["Blue runs attest and receive their secrets, on simulated hardware: no TEE."]
    if any(bar.label.endswith("*") for bar in bars):
        notes[0] += " * From submission to the first line."
    notes.append(", ".join(filter(None, (results.machine.get("Processor"), results.date))))
    title = f"{results.agent or 'A trivial agent'}, start to exit (median)"
    chart = _Chart(title, sorted(bars, key=lambda bar: bar.length), 760, 160, notes=notes)
    return render("bench/report/templates/chart.svg", chart=chart)


def _bar(row: Row, label: str) -> _Bar:
    ratio = f", {times(row.ratio.median)} {row.baseline}" if row.ratio else ""
    colour = _OURS if row.ours else _PEER
    return _Bar(label, [(row.median, colour)], f"{figure(row.median)} {row.unit}{ratio}")
