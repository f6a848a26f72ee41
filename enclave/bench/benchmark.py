"""One whole benchmark: sets up, measures what was asked for, and cleans up."""

import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from attest.errors import Unavailable
from enclave.backends.gramine.sizing import enclave_size
from enclave.bench.lab import Lab, open_lab
from enclave.bench.machine import describe
from enclave.bench.model import model
from enclave.bench.results import FORMAT, MEANINGS, Estimate, Results, Row
from enclave.bench.rounds import Failed, Pace
from enclave.bench.subject import Subject
from enclave.bench.suite import WHOLE_RUN, Trial, compare_runs, trials_for
from enclave.bench.targets import measure_target

ROUNDS = {False: 15, True: 7}
QUICK_SECONDS = 12.0  # for each of a quick suite's two launches
# Docker is measured only on request, because it imports an image into a shared daemon.
USUAL = tuple(name for name in MEANINGS if name != "docker")


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """What to measure, on which backends and peers, and for how many rounds."""

    subject: Subject | None = None  # None is the built-in agent
    measures: Sequence[str] = ()  # of the built-in suite
    targets: Sequence[str] = ()
    on: Sequence[str] = USUAL
    quick: bool = False
    rounds: int | None = None
    sgx_broker: Path | None = None

    @property
    def agent(self) -> str | None:
        return self.subject.manifest.agent.name if self.subject else None

    @property
    def most_rounds(self) -> int:
        return self.rounds or ROUNDS[self.quick]


def benchmark(plan: Plan, progress: Callable[[str], None] = lambda _: None) -> Results:
    """Carry out `plan`. A peer that is missing or fails gets a row that says why."""
    load = os.getloadavg()[0]
    time_limit = QUICK_SECONDS if plan.quick and not plan.rounds else None
    pace = Pace(plan.most_rounds, plan.quick, time_limit, progress)
    trials = trials_for(plan.measures, plan.quick)
    if subject := plan.subject:
        trials = [Trial([WHOLE_RUN], subject.args, network=bool(subject.manifest.network))]

    progress("Setting up: a broker, a host and a bundle")
    with open_lab(plan.subject, plan.sgx_broker) as lab:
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
            warm_up = not (time_limit and rows)
            rows += compare_runs(lab, trial, absent, msgspec.structs.replace(pace, warm_up=warm_up))
        modelled, note = _model(lab, trials, rows, progress)
        targets = [row for name in plan.targets for row in measure_target(lab, name, pace)]

    measured = [row for row in (*rows, *targets) if row.samples]
    used = dict.fromkeys(name for row in measured for name in (row.on, row.baseline))
    return Results(
        format=FORMAT,
        agent=plan.agent,
        quick=plan.quick,
        date=datetime.now(UTC).date().isoformat(),
        machine=describe([name for name in (*MEANINGS, "tinyproxy") if name in used], load),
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
