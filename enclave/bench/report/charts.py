"""Bar charts as SVG, with no script, font or style sheet to fetch."""

from collections.abc import Sequence

import msgspec

from attest.errors import BadInput
from enclave.base.pages import escape
from enclave.bench.report.tables import figure, times
from enclave.bench.results import Results, Row
from enclave.bench.suite import START_UP, WHOLE_RUN

__all__ = ["headline", "measure_chart", "phase_chart"]

_OURS, _PEER, _INK, _FAINT = "#0b6bcb", "#a3adb8", "#1c2430", "#5b6675"
_PHASE_COLOURS = ("#a3adb8", "#0072b2", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#56b4e9")
_PITCH, _THICKNESS, _TOP, _MARGIN = 24, 15, 40, 14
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


def measure_chart(title: str, rows: Sequence[Row]) -> str:
    return _chart(title, [_bar(row, row.on) for row in rows if row.samples], 470, 108)


def phase_chart(rows: Sequence[Row]) -> str:
    colours = dict(zip(rows[0].phases, _PHASE_COLOURS, strict=False))
    bars = [
        _Bar(
            row.on,
            [(row.phases.get(name, 0), colour) for name, colour in colours.items()],
            f"{figure(sum(row.phases.values()))} ms",
        )
        for row in rows
    ]
    return _chart("One run, step by step", bars, 956, 108, legend=list(colours.items()))


def headline(results: Results) -> str:
    """Start-up, in every way that was measured."""
    bars = [_bar(r, r.on) for r in results.rows if r.samples and r.measure in (START_UP, WHOLE_RUN)]
    warm = [r for r in results.targets if r.samples and r.measure in _HEADLINE_TARGETS]
    bars += [_bar(row, _HEADLINE_TARGETS[row.measure]) for row in warm]
    if not bars:
        raise BadInput("The chart shows start-up, which was not measured.", "Measure start-up.")
    notes = ["Blue runs attest with a TPM and an SGX quote, and receive their secrets."]
    if not any(row.on == "gramine-sgx" and row.samples for row in results.rows):
        notes = ["Blue runs attest and receive their secrets, on simulated hardware: no TEE."]
    if any(bar.label.endswith("*") for bar in bars):
        notes[0] += " * From submission to the first line."
    notes.append(", ".join(filter(None, (results.machine.get("Processor"), results.date))))
    title = f"{results.agent or 'A trivial agent'}, start to exit (median)"
    return _chart(title, sorted(bars, key=lambda bar: bar.length), 760, 160, notes=notes)


def _bar(row: Row, label: str) -> _Bar:
    ratio = f", {times(row.ratio.median)} {row.baseline}" if row.ratio else ""
    colour = _OURS if row.ours else _PEER
    return _Bar(label, [(row.median, colour)], f"{figure(row.median)} {row.unit}{ratio}")


def _chart(
    title: str,
    bars: Sequence[_Bar],
    width: int,
    left: int,
    legend: Sequence[tuple[str, str]] = (),
    notes: Sequence[str] = (),
) -> str:
    room = width - left - _MARGIN - 7 * max((len(bar.remark) for bar in bars), default=0)
    scale = max(room, 1) / (max((bar.length for bar in bars), default=0) or 1)
    shapes = [_text(_MARGIN, 25, title, 'font-size="14" font-weight="600"')]
    y = _TOP
    for bar in bars:
        x = float(left)
        shapes.append(_text(left - 8, y + 12, bar.label, 'text-anchor="end"'))
        for length, colour in bar.parts:
            shapes.append(_box(x, y, length * scale, _THICKNESS, colour))
            x += length * scale
        shapes.append(_text(x + 6, y + 12, bar.remark, f'fill="{_FAINT}"'))
        y += _PITCH
    x = left
    for name, colour in legend:
        shapes += [_box(x, y + 4, 10, 10, colour), _text(x + 15, y + 13, name)]
        x += 36 + 7 * len(name)
    y += _PITCH * bool(legend)
    for note in notes:
        y += 16
        shapes.append(_text(_MARGIN, y - 2, note, f'font-size="11" fill="{_FAINT}"'))
    height = y + 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            f'width="{width}" height="{height}" role="img" font-family="system-ui, sans-serif" '
            f'font-size="12" fill="{_INK}"><title>{escape(title)}</title>',
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'
