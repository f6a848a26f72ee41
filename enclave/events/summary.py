"""What is said about a run's denials when it ends."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from enclave.events.report import Report

MAX_SHOWN_OF_A_KIND = 5


def summary(report: Report) -> Iterator[str]:
    """Yield one remark at a time. The guest's reports come last, and are marked as its own."""
    counts: Counter[tuple[str, str]] = Counter()
    shown = []
    for denial in sorted(report.denials, key=lambda each: each.observer == "guest"):
        counts[denial.observer, denial.kind] += 1
        if counts[denial.observer, denial.kind] <= MAX_SHOWN_OF_A_KIND:
            shown.append(denial)
            yield f"blocked{', says the guest' if denial.observer == 'guest' else ''}: {denial}"
    if more := len(report.denials) - len(shown):
        yield f"blocked: {more:,} more, which --report and --audit list"
    if report.denials_left_out:
        yield f"a flood: at least {report.denials_left_out:,} further events were not recorded"
    if changes := dict.fromkeys(denial.allow for denial in shown if denial.allow):
        lines = textwrap.indent("\n\n".join(changes), "    ")
        yield (
            "these lines in the manifest would allow it. A hijacked agent chooses what to ask "
            f"for, so take only what it needs, and rebuild:\n\n{lines}\n"
        )
    if report.audit_trouble:
        yield f"warning: the audit stream is incomplete: {report.audit_trouble}"
