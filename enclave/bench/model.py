"""What SGX might cost, for a machine without it. Modelled from published figures, not measured."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from enclave.bench.lab import Lab
from enclave.bench.processes import find
from enclave.bench.results import Estimate, Row
from enclave.bench.suite import Trial

CYCLES_PER_EXIT = (8_200, 24_000)
SLOWDOWN = (1.048, 1.25)
BUILD_SECONDS_PER_GB = (0.07 * 1.9, 5.4)
TPM_QUOTE_MS = (23, 600)
CLOCK_HZ = 2.5e9

SOURCES = (
    (
        "Leaving the enclave for a system call: 8,200 to 24,000 cycles",
        "Weisse et al., HotCalls, ISCA 2017 (8,200 to 17,000); Gramine's performance.rst "
        "(8,000 to 12,000 each way)",
    ),
    (
        "Computing in encrypted memory: 4.8% to 25% slower",
        "Chrapek et al., arXiv:2509.18886 (Llama 2); Gramine's performance.rst (PyTorch)",
    ),
    (
        "Building an enclave, at launch and at each fork: 0.13 to 5.4 s per GB",
        "VXAPPS/sgx-benchmark (1.9 on Ice Lake, 5.4 on SGX1); Dhanraj et al., arXiv:2504.16251 "
        "(up to 93% less with EDMM)",
    ),
    (
        "A hardware TPM's quote: 23 to 600 ms",
        "wolfTPM's README (P-256 signatures, from 23); Chrome's field study, second-hand (p95)",
    ),
)
ASSUMPTIONS = (
    "It assumes a 2.5 GHz clock, an enclave that fits in the EPC, and one exit for each system "
    "call of the native run. It leaves out the DCAP quote, for which we found no published time."
)

_CALL = re.compile(r"(\d+) +(\w+)\((0x[0-9a-f]+|0)?")
_CLONE_THREAD = 0x10000
_ENCLAVES_AT_LAUNCH = 2  # the supervisor's and the agent's


class Counts(msgspec.Struct):
    """The system calls in a part of a trace, and those of them that start a process."""

    calls: int = 0
    forks: int = 0
    execs: int = 0


def model(lab: Lab, trial: Trial, rows: Sequence[Row], enclave_bytes: int) -> Iterator[Estimate]:
    """Estimate from a trace of one native run. The trace holds none of the agent's strings."""
    log = lab.folder / "trace"
    strace: list[str | Path] = [find("strace", "strace"), "-f", "-qq", "-e", "raw=all", "-o", log]
    lab.run("native", trial.job, under=strace)
    whole = trial.is_whole
    with log.open(errors="replace") as lines:
        if lab.program.needs_root:  # up to the second execve, the calls are bubblewrap's
            list(islice((line for line in lines if " execve(" in line), 2))
        counts = count(lines, split=not whole)
    log.unlink()
    tpm = whole and lab.subject.manifest.tpm
    for measure, counted in zip(trial.measures, counts if whole else counts[2::2], strict=False):
        measured = {r.on: r for r in rows if r.measure == measure and r.samples}
        if base := measured.get("gramine-direct") or measured.get("sim"):
            yield estimate(base, counted, enclave_bytes, launch=whole, tpm=tpm)


def count(trace: Iterable[str], *, split: bool) -> list[Counts]:
    """Count calls. With `split`, start anew at each line that the first process prints."""
    counts, first = [Counts()], None
    for match in filter(None, map(_CALL.match, trace)):
        process, name, argument = match[1], match[2], int(match[3] or "0", 16)
        first = first or process
        if split and (process, name, argument) == (first, "write", 1):
            counts.append(Counts())
            continue
        counts[-1].calls += 1
        counts[-1].execs += name == "execve" and process != first
        threads = name == "clone" and argument & _CLONE_THREAD
        counts[-1].forks += name in ("fork", "vfork", "clone") and not threads
    return counts


def estimate(base: Row, counts: Counts, enclave_bytes: int, *, launch: bool, tpm: bool) -> Estimate:
    """Add the published costs, at their lowest and highest, to a measured row."""
    # The trace does not show clone3's flags, so a process made by it counts when it calls execve.
    enclaves = (_ENCLAVES_AT_LAUNCH if launch else 0) + max(counts.forks, counts.execs)
    low, high = (
        base.median * SLOWDOWN[end]
        + counts.calls * CYCLES_PER_EXIT[end] / CLOCK_HZ * 1000
        + enclaves * enclave_bytes / 1e9 * BUILD_SECONDS_PER_GB[end] * 1000
        + tpm * TPM_QUOTE_MS[end]
        for end in (0, 1)
    )
    return Estimate(
        measure=base.measure,
        based_on=base.on,
        based_on_ms=base.median,
        system_calls=counts.calls,
        enclaves=enclaves,
        low_ms=low,
        high_ms=high,
        baseline=base.baseline,
        baseline_ms=base.baseline_median,
    )
