"""The tokens that a reply has reported so far."""

from dataclasses import dataclass, field

MAX_REPORTED = 1 << 40


@dataclass
class Usage:
    """A report counts in place of the call's reserve only once it is known to be the last."""

    input: int = 0  # with those read from a cache, or written to it
    output: int = 0  # with thoughts
    is_final: bool = False
    is_final_at_end: bool = False  # if the reply then ends, and is not cut
    parts: dict[str, int] = field(default_factory=dict)  # of a report that comes in pieces

    def note(self, tokens_in: int, tokens_out: int, total: int = 0) -> None:
        """Reports are running totals, so the highest stands. What else `total` has is output."""
        self.input = max(self.input, tokens_in)
        self.output = max(self.output, tokens_out, total - tokens_in)


def counts_in(report: object) -> dict[str, int]:
    """The members of a report that are counts. Anything but an object has none."""
    members = report.items() if isinstance(report, dict) else ()
    return {key: n for key, n in members if type(n) is int and 0 <= n <= MAX_REPORTED}


def total_of(counts: dict[str, int], *keys: str) -> int:
    """The sum of those that are present."""
    return sum(counts.get(key, 0) for key in keys)
