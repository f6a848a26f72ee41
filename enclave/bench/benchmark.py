"""One whole benchmark: sets up, measures what was asked for, and cleans up."""

import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from attest.errors import Unavailable
from enclave.backends.gramine.checks import DEVICE
from enclave.backends.gramine.sizing import enclave_size
from enclave.base.release import VERSION
from enclave.bench.lab import Lab
from enclave.bench.model import model
from enclave.bench.processes import Command, call, find
from enclave.bench.program import Job
from enclave.bench.results import FORMAT, MEANINGS, Estimate, Results, Row
from enclave.bench.rounds import Failed, Pace
from enclave.bench.subject import Subject
from enclave.bench.suite import WHOLE_RUN, Trial, compare_runs, trials_for
from enclave.bench.targets import measure_target

# Docker is measured only on request, because it imports an image into a shared daemon.
USUAL = tuple(name for name in MEANINGS if name != "docker")
_PROGRAMS = {"gvisor": "runsc", "sim": "bwrap", "gramine-direct": "gramine-manifest"}


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """What to measure, on which backends and peers, and for how many rounds."""

    subject: Subject | None  # None is the built-in agent
    measures: Sequence[str]  # of the built-in suite
    targets: Sequence[str]
    on: Sequence[str]
    pace: Pace
    sgx_broker: Path | None

    @property
    def agent(self) -> str | None:
        return self.subject.manifest.agent.name if self.subject else None


def benchmark(plan: Plan, progress: Callable[[str], None]) -> Results:
    """Carry out `plan`. A peer that is missing or fails gets a row that says why."""
    load = os.getloadavg()[0]
    pace = msgspec.structs.replace(plan.pace, progress=progress)
    trials = trials_for(plan.measures, pace.quick)
    if subject := plan.subject:
        trials = [Trial([WHOLE_RUN], Job(subject.args, network=bool(subject.manifest.network)))]

    progress("Setting up: a broker, a host and a bundle")
    with ExitStack() as held:
        lab = Lab(plan.subject, plan.sgx_broker, held)
        absent: dict[str, str | None] = {}
        for name in MEANINGS if trials else ():
            if name in plan.on:
                progress(f"Setting up: {name}")
                absent[name] = lab.lacks(name)
            elif plan.on == USUAL:
                absent[name] = f"Name it with --on {name}: it imports an image into the daemon."
        rows: list[Row] = []
        for trial in trials:
            # Under a time limit, the start-up rounds also serve as the workloads' warm-up.
            warm_up = not (pace.seconds and rows)
            rows += compare_runs(lab, trial, absent, msgspec.structs.replace(pace, warm_up=warm_up))
        modelled, note = _model(lab, trials, rows, progress)
        targets = [row for name in plan.targets for row in measure_target(lab, name, pace)]

    measured = [row for row in (*rows, *targets) if row.samples]
    used = dict.fromkeys(name for row in measured for name in (row.on, row.baseline))
    return Results(
        format=FORMAT,
        agent=plan.agent,
        quick=pace.quick,
        date=datetime.now(UTC).date().isoformat(),
        machine=_machine([name for name in (*MEANINGS, "tinyproxy") if name in used], load),
        rows=tuple(rows),
        targets=tuple(targets),
        modelled=tuple(modelled),
        model_note=note,
    )


def _model(
    lab: Lab, trials: Sequence[Trial], rows: Sequence[Row], progress: Callable[[str], None]
) -> tuple[list[Estimate], str]:
    measured = {row.on for row in rows if row.samples}
    if not trials or "gramine-sgx" in measured:
        return [], ""
    if "native" not in measured or measured.isdisjoint(("sim", "gramine-direct")):
        return [], "Not modelled: it needs measurements of native, and of sim or gramine-direct."
    manifest = lab.subject.manifest
    size = enclave_size(manifest.sgx, manifest.limits)
    progress("Counting system calls")
    try:
        estimates = [each for trial in trials for each in model(lab, trial, rows, size)]
    except (Unavailable, Failed) as problem:
        return [], f"Not modelled: {' '.join(str(problem).split())}"
    return estimates, f"For an enclave of {size / 2**20:,.0f} MiB."


def _machine(used: Iterable[str], load_before: float) -> dict[str, str]:
    """What bears on the figures, with the versions of the programs `used`. No host or user name."""
    processors = Path("/proc/cpuinfo").read_text(errors="replace")
    chip = re.search(r"^model name\s*: (.*)$", processors, re.MULTILINE)
    virtual = ", virtual" if re.search(r"\bhypervisor\b", processors) else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    system = f"Linux {platform.release()}"
    with suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    programs = [f"enclave-runner {VERSION}", f"Python {platform.python_version()}"]
    for name in used:
        with suppress(Unavailable):
            program = _PROGRAMS.get(name, name)
            flag = "-v" if name == "tinyproxy" else "--version"
            said = call(Command([find(program, program), flag], os.environ))
            if number := re.search(rb"\d+\.\d[\w.~]*", said):
                programs.append(f"{program.removesuffix('-manifest')} {number[0].decode()}")
    return {
        "Processor": f"{len(os.sched_getaffinity(0))} cores of "
        f"{chip[1] if chip else platform.machine()}{virtual}",
        "Memory": f"{memory / 2**30:.0f} GiB",
        "SGX": "present" if os.path.exists(DEVICE) else "absent",
        "System": system,
        "User": "unprivileged" if os.geteuid() else "root",
        "Programs": ", ".join(programs),
        "Load average before": f"{load_before:.2f}",
    }
