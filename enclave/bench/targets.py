"""The speeds that enclave-runner holds itself to, each as a ratio to a peer in the same rounds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from attest.errors import Unavailable
from enclave.bench.deployment import enclave_command
from enclave.bench.lab import DEV, Lab
from enclave.bench.processes import Ask, worker
from enclave.bench.results import Row, Status, Target, row
from enclave.bench.rounds import LEAST_ROUNDS, Failed, Pace, interleave
from enclave.bench.suite import trials_for
from enclave.bench.tunnels import Tunnel, open_tunnels

FEW, MANY = 10, 100
MAX_BURST_ROUNDS = 6

Samples = Mapping[str, Sequence[float]]  # ours first, and then the baseline's


class _Goal(msgspec.Struct, frozen=True):
    target: Target
    on: str
    unit: str
    baseline: str = ""


def _require(lab: Lab, *names: str) -> None:
    for name in names:
        if why := lab.lacks(name):
            raise Unavailable(why if why.startswith(name) else f"{name}: {why}")


def _whole_run(lab: Lab, on: str) -> Callable[[], float]:
    _require(lab, on)
    return lambda: lab.run(on).timed.seconds * 1000


def _cold(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    trials = {"ours": _whole_run(lab, DEV if name == "dev" else "sim")}
    return [interleave(name, {**trials, "podman": _whole_run(lab, "podman")}, pace).whole()]


@contextmanager
def _runner(lab: Lab, backend: str, pool: bool = False) -> Iterator[Ask]:
    _require(lab, backend)
    deployment = lab.deployment(backend)
    with worker("enclave.bench.resident", enclave_command(deployment.host).env) as ask:
        bundle = str(deployment.bundle(backend))
        ask(bundle=bundle, broker=deployment.url, backend=backend, pool=pool)
        yield ask


def _checked(lab: Lab, reply: Any) -> Any:
    failures = []
    for run in reply["runs"]:
        try:
            if run["failure"]:
                raise Failed(run["failure"])
            lab.checker.check((), run["stdout"].encode(), {})
        except Failed as failure:
            failures.append(failure)
    if failures:
        raise Failed(f"{len(failures)} of {len(reply['runs'])} runs failed: {failures[0]}")
    return reply


def _resident(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    pool, runc = name != "resident", _whole_run(lab, "runc")
    with _runner(lab, TARGETS[name].goals[0].on, pool) as ask:

        def ours() -> float:
            return float(_checked(lab, ask())["first_line" if pool else "seconds"]) * 1000

        return [interleave(name, {"ours": ours, "runc": runc}, pace).whole()]


def _steady(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    _require(lab, "sim", "runc")
    workload = name.removeprefix("steady-")
    (trial,) = trials_for([workload], pace.quick)

    def sample(on: str) -> float:
        return trial.milliseconds(trial.run(lab, on), workload)

    return [interleave(name, {on: partial(sample, on) for on in ("sim", "runc")}, pace).whole()]


def _gateway(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    with open_tunnels(lab.folder) as tunnels:
        taken: list[Samples] = []
        for measure in (Tunnel.mebibytes_per_second, Tunnel.connect_ms):
            trials = {on: partial(measure, tunnels[on]) for on in ("gateway", "tinyproxy")}
            taken.append(interleave(name, trials, pace).whole())
        return taken


def _concurrent(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    def burst(size: int) -> tuple[float, float]:
        # A fresh runner each time: memory that an earlier burst freed would hide this one's.
        with _runner(lab, "sim") as ask:
            _checked(lab, ask())
            reply = _checked(lab, ask(burst=size))
        return reply["seconds"] * 1000 / size, reply["memory"] / 1e6 / size

    rounds = min(pace.rounds, LEAST_ROUNDS if pace.quick else MAX_BURST_ROUNDS)
    trials = {f"{size} at once": partial(burst, size) for size in (MANY, FEW)}
    pace = msgspec.structs.replace(pace, rounds=rounds)
    many, few = interleave(name, trials, pace).whole().values()
    return [
        {"ours": [ms for ms, _ in many], "few": [ms for ms, _ in few]},
        {"ours": [megabytes for _, megabytes in many]},
    ]


class _Experiment:
    """`take` gives the samples for each of its goals."""

    def __init__(self, take: Callable[[Lab, str, Pace], list[Samples]], *goals: _Goal) -> None:
        self.take, self.goals = take, goals


def _pool(backend: str) -> _Experiment:
    target = Target(f"Pool on {backend}, submit to first line", "under", 1.0)
    return _Experiment(_resident, _Goal(target, backend, "ms", "runc"))


def _on_sim(title: str, bound: float, baseline: str) -> _Goal:
    return _Goal(Target(title, "at most", bound), "sim", "ms", baseline)


TARGETS = {
    "cold": _Experiment(_cold, _on_sim("Cold enclave run", 1.5, "podman")),
    "dev": _Experiment(_cold, _on_sim("Cold enclave run --dev", 3.0, "podman")),
    "resident": _Experiment(_resident, _on_sim("From a resident Runner", 2.5, "runc")),
    "pool": _pool("sim"),
    "pool-gramine": _pool("gramine-direct"),
    "steady-cpu": _Experiment(_steady, _on_sim("Steady state, CPU", 1.03, "runc")),
    "steady-files": _Experiment(_steady, _on_sim("Steady state, files", 1.03, "runc")),
    "steady-agent-loop": _Experiment(_steady, _on_sim("Steady state, agent loop", 1.03, "runc")),
    "gateway": _Experiment(
        _gateway,
        _Goal(Target("Gateway, throughput", "at least", 3.0), "gateway", "MiB/s", "tinyproxy"),
        _Goal(Target("Gateway, connect and echo", "at most", 1.5), "gateway", "ms", "tinyproxy"),
    ),
    "concurrent": _Experiment(
        _concurrent,
        _on_sim(f"{MANY} at once with none failing, time per run", 1.3, f"{FEW} at once"),
        _Goal(Target(f"{MANY} at once, runner memory per run", "under", 5.0), "sim", "MB"),
    ),
}


def measure_target(lab: Lab, name: str, pace: Pace) -> list[Row]:
    """Run one of `TARGETS`, and return a row for each of its goals."""
    experiment = TARGETS[name]
    goals = experiment.goals
    measures = [name if len(goals) == 1 else f"{name}, {goal.unit}" for goal in goals]
    try:
        taken = experiment.take(lab, name, pace)
    except (Unavailable, Failed) as problem:
        status: Status = "failed" if isinstance(problem, Failed) else "not measured"
        why = " ".join(str(problem).split())
        return [
            Row(measure=measure, on=goal.on, status=status, why=why, target=goal.target)
            for measure, goal in zip(measures, goals, strict=True)
        ]
    rows = []
    for measure, goal, samples in zip(measures, goals, taken, strict=True):
        ours, *theirs = samples.values()
        found = row(measure, goal.on, goal.unit, ours, goal.baseline, *theirs)
        rows.append(msgspec.structs.replace(found, target=goal.target))
    return rows
