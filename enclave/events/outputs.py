"""Where `enclave run` sends the output and the audit stream, and what it says at the end."""

from __future__ import annotations

import os
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from attest.errors import BadInput

if TYPE_CHECKING:
    from enclave.events.report import Difference, Report

MAX_SHOWN_OF_A_KIND = 5
_ONLY_TRIED = ("optional_calls", "interfaces", "udp")  # by glibc, for one, in most runs


@contextmanager
def outputs(audit: Path | None) -> Iterator[tuple[BinaryIO | None, BinaryIO, BinaryIO | None]]:
    """Yield stdout, stderr and the audit file."""
    with ExitStack() as stack:
        file = stack.enter_context(audit_file(audit)) if audit else None
        yield _standard(1, stack) if sys.stdout else None, _standard(2, stack), file


def _standard(descriptor: int, stack: ExitStack) -> BinaryIO:
    return filtered(os.fdopen(descriptor, "wb", buffering=0, closefd=False), stack)


def filtered(stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    """The stream or, for a terminal, a filter in front of it, which lasts as long as `stack`."""
    if not stream.isatty():
        return stream
    from enclave.events.terminal import TerminalFilter

    return cast("BinaryIO", stack.enter_context(TerminalFilter(stream)))


def audit_file(path: Path) -> BinaryIO:
    """For appending, so that runs can share it."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    try:
        descriptor = os.open(path, flags, 0o600)
    except OSError as error:
        raise BadInput(
            f"Cannot write the audit file {path}: {error.strerror}.",
            "Check that its folder exists and is writable, or that a FIFO has its reader.",
        ) from None
    with suppress(OSError):  # it may be ours to write to, and not to read
        _end_last_line(descriptor)
    return open(descriptor, "ab", buffering=0)


def _end_last_line(descriptor: int) -> None:
    """A full disk can cut a record short. This run's first one must not be lost by joining it."""
    state = os.fstat(descriptor)
    if stat.S_ISREG(state.st_mode) and state.st_size:
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:
            if os.pread(file.fileno(), 1, state.st_size - 1) != b"\n":
                os.write(descriptor, b"\n")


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
        import textwrap

        lines = textwrap.indent("\n\n".join(changes), "    ")
        yield (
            "these lines in the manifest would allow it. A hijacked agent chooses what to ask "
            f"for, so take only what it needs, and rebuild:\n\n{lines}\n"
        )
    if report.audit_trouble:
        yield f"warning: the audit stream is incomplete: {report.audit_trouble}"
    yield from _about_gramine(report)


def notable_differences(report: Report) -> list[Difference]:
    """Those that the run met, less the calls that libraries only try, unless the agent failed."""
    return [
        each
        for each in report.differences
        if each.calls and (each.name not in _ONLY_TRIED or report.exit_code)
    ]


def _about_gramine(report: Report) -> Iterator[str]:
    labels = {"refused": "refused", "would-fail": "would fail in production", "met": "would differ"}
    notable = notable_differences(report)
    yield from (f"{labels[each.how]}: {each}" for each in notable)
    if report.rehearsed:
        rest = ", ".join(each.name for each in report.differences if each not in notable)
        yield f"rehearsed for Gramine, which may still differ in what --report describes: {rest}"
    elif notable:
        yield (
            'under [agent], `backend = "gramine-sgx"` makes `sim` fail where Gramine would, and '
            '`backend = "sim"` ends these warnings'
        )
