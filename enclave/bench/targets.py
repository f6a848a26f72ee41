"""The speeds that enclave-runner holds itself to, each as a ratio to a peer in the same rounds."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import msgspec

from attest.errors import Unavailable
from enclave.backends.vm import accelerator, qemu
from enclave.bench.lab import DEV, Lab, enclave_command
from enclave.bench.processes import Ask, Command, find, output_tail, time_command, worker
from enclave.bench.program import Job
from enclave.bench.results import Row, Status, Target, row
from enclave.bench.rounds import LEAST_ROUNDS, Failed, Pace, interleave
from enclave.bench.service import ServiceLab
from enclave.bench.suite import START_UP, trials_for
from enclave.bench.tunnels import Tunnel, open_tunnels
from enclave.builder.vm import cached_image
from enclave.builder.vm.bare import FIRST_LINE, bare_boot

FEW, MANY = 10, 100
MAX_BURST_ROUNDS = 6
_VM_MEMORY_MIB = 2600  # about what a run with no limit gets

Samples = Mapping[str, Sequence[float]]  # ours first, and then the baseline's


class _Goal(msgspec.Struct, frozen=True):
    target: Target
    on: str
    unit: str
    baseline: str = ""


def _require(lab: Lab, name: str) -> None:
    if why := lab.lacks(name):
        raise Unavailable(why if why.startswith(name) else f"{name}: {why}")


def _timer(lab: Lab, on: str, measure: str, pace: Pace) -> Callable[[], float]:
    _require(lab, on)
    (trial,) = trials_for([measure], pace.quick)
    return lambda: trial.milliseconds(trial.run(lab, on), measure)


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
            lab.subject.check((), run["stdout"].encode(), {})
        except Failed as failure:
            failures.append(failure)
    if failures:
        raise Failed(f"{len(failures)} of {len(reply['runs'])} runs failed: {failures[0]}")
    return reply


def _resident(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    pool, runc = name != "resident", _timer(lab, "runc", START_UP, pace)
    with _runner(lab, TARGETS[name].goals[0].on, pool) as ask:

        def ours() -> float:
            return float(_checked(lab, ask())["first_line" if pool else "seconds"]) * 1000

        return [interleave(name, {"ours": ours, "runc": runc}, pace).whole()]


def _gateway(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    with open_tunnels(lab.folder) as tunnels:
        return [
            interleave(name, {on: partial(measure, tunnels[on]) for on in tunnels}, pace).whole()
            for measure in (Tunnel.mebibytes_per_second, Tunnel.connect_ms)
        ]


def _service(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    _require(lab, "runc")
    with ExitStack() as held:
        own, count = ServiceLab(lab.folder / name, held), 50 if pace.quick else 1000
        servers = {"ours": own.ours("sim"), "runc": own.under_runc()}
        trials = {on: partial(each.milliseconds, count) for on, each in servers.items()}
        return [interleave(name, trials, pace).whole()]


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


def _vm(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    """The whole command, with its bundle and attestation, against a boot with nothing of ours."""
    if pace.quick:
        raise Unavailable("--quick leaves out VMs, because each boot takes seconds.")
    qemu.require()
    _require(lab, "vm")
    size = qemu.Machine(memory_mib=_VM_MEMORY_MIB, cpus=min(2, os.cpu_count() or 1))
    program, *words = bare_boot(
        size, accelerator.choose(cached_image(pace.progress)), pace.progress
    )
    bare_command = Command([find(program, "qemu-system-x86"), *words], os.environ)

    def bare() -> float:
        timed = time_command(bare_command)
        lines = [FIRST_LINE in line for line in timed.stdout.split(b"\n")[: len(timed.stamps)]]
        if not any(lines):
            raise Failed(f"its Python printed nothing: {output_tail(timed.stdout)}")
        return timed.stamps[lines.index(True)] * 1000

    pace = msgspec.structs.replace(pace, rounds=min(pace.rounds, MAX_BURST_ROUNDS))
    if name == "vm":
        trials = {"ours": lambda: lab.run("vm", Job()).stamps[0] * 1000, "bare": bare}
        return [interleave(name, trials, pace).whole()]

    def pooled() -> float:
        # A runner for each round, or its next VM would boot beside the baseline.
        with _runner(lab, "vm", pool=True) as ask:
            return float(_checked(lab, ask())["first_line"]) * 1000

    return [interleave(name, {"ours": pooled, "bare": bare}, pace).whole()]


class _Experiment:
    """`take` gives the samples for each of its goals."""

    def __init__(self, take: Callable[[Lab, str, Pace], list[Samples]], *goals: _Goal) -> None:
        self.take, self.goals = take, goals


def _pool(backend: str) -> _Experiment:
    target = Target(f"Pool on {backend}, submit to first line", "under", 1.0)
    return _Experiment(_resident, _Goal(target, backend, "ms", "runc"))


def _on_vm(title: str, bound: float) -> _Experiment:
    return _Experiment(_vm, _Goal(Target(title, "at most", bound), "vm", "ms", "a bare boot"))


def _on_sim(title: str, bound: float, baseline: str) -> _Goal:
    return _Goal(Target(title, "at most", bound), "sim", "ms", baseline)


def _command(title: str, bound: float, peer: str, measure: str, ours: str = "sim") -> _Experiment:
    def take(lab: Lab, name: str, pace: Pace) -> list[Samples]:
        trials = {on: _timer(lab, on, measure, pace) for on in (ours, peer)}
        return [interleave(name, trials, pace).whole()]

    return _Experiment(take, _on_sim(title, bound, peer))


TARGETS = {
    "cold": _command("Cold enclave run", 1.5, "podman", START_UP),
    "dev": _command("Cold enclave run --dev", 3.0, "podman", START_UP, ours=DEV),
    "resident": _Experiment(_resident, _on_sim("From a resident Runner", 2.5, "runc")),
    "pool": _pool("sim"),
    "pool-gramine": _pool("gramine-direct"),
    "vm": _on_vm("Cold enclave run on vm, to first line", 2.0),
    "pool-vm": _on_vm("Pool on vm, submit to first line", 0.25),
    "steady-cpu": _command("Steady state, CPU", 1.03, "runc", "cpu"),
    "steady-files": _command("Steady state, files", 1.03, "runc", "files"),
    "steady-agent-loop": _command("Steady state, agent loop", 1.03, "runc", "agent-loop"),
    "gateway": _Experiment(
        _gateway,
        _Goal(Target("Gateway, throughput", "at least", 3.0), "gateway", "MiB/s", "tinyproxy"),
        _Goal(Target("Gateway, connect and echo", "at most", 1.5), "gateway", "ms", "tinyproxy"),
    ),
    "service": _Experiment(_service, _on_sim("A service, one kept-alive request", 1.5, "runc")),
    "concurrent": _Experiment(
        _concurrent,
        _on_sim(f"{MANY} at once with none failing, time per run", 1.3, f"{FEW} at once"),
        _Goal(Target(f"{MANY} at once, runner memory per run", "under", 5.0), "sim", "MB"),
    ),
}


def measure_target(lab: Lab, name: str, pace: Pace) -> Iterator[Row]:
    """Run one of `TARGETS`, and yield a row for each of its goals."""
    goals = TARGETS[name].goals
    measures = [name if len(goals) == 1 else f"{name}, {goal.unit}" for goal in goals]
    try:
        taken = TARGETS[name].take(lab, name, pace)
    except (Unavailable, Failed) as problem:
        status: Status = "failed" if isinstance(problem, Failed) else "not measured"
        why = " ".join(str(problem).split())
        for measure, goal in zip(measures, goals, strict=True):
            yield Row(measure=measure, on=goal.on, status=status, why=why, target=goal.target)
        return
    for measure, goal, samples in zip(measures, goals, taken, strict=True):
        ours, *theirs = samples.values()
        found = row(measure, goal.on, goal.unit, ours, goal.baseline, *theirs)
        yield msgspec.structs.replace(found, target=goal.target)
