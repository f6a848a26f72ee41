"""How soon an agent on the `openai` SDK has its client ready."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import tomli_w

from attest.errors import Unavailable
from enclave.bench.lab import Lab
from enclave.bench.program import Job
from enclave.bench.results import Target
from enclave.bench.rounds import Pace, interleave
from enclave.bench.subject import Subject
from enclave.bench.targets.goals import (
    Experiment,
    Goal,
    Samples,
    checked,
    on_sim,
    require,
    resident_runner,
)
from enclave.manifest import load_manifest

_REQUIREMENT = "openai==3.76.1"
# It shows that its client has the secret, but not the value, and calls nobody.
_AGENT = """\
from openai import OpenAI
client = OpenAI()
assert client.chat.completions.create
print("ready", sum(client.api_key.encode()), flush=True)
"""
_MANIFEST = {
    "agent": {"name": "bench-sdk", "entry": "agent.py", "preload": ["openai"]},
    "secrets": [{"name": "model-key", "env": "OPENAI_API_KEY"}],
}


@contextmanager
def sdk_lab(lab: Lab, name: str, pace: Pace) -> Iterator[Lab]:
    """A lab of its own, in which every peer runs this agent."""
    if pace.quick:
        raise Unavailable("--quick leaves out the openai SDK, which must be downloaded.")
    folder, key = lab.folder / name, os.urandom(24).hex().encode()
    folder.mkdir()
    (folder / "enclave.toml").write_text(tomli_w.dumps(_MANIFEST))
    (folder / "requirements.txt").write_text(_REQUIREMENT)
    (folder / "agent.py").write_text(_AGENT)
    subject = Subject(load_manifest(folder), {"model-key": key}, expect=b"ready %d\n" % sum(key))
    with ExitStack() as held:
        yield Lab(subject, None, held)


def _first_line(lab: Lab, on: str) -> Callable[[], float]:
    require(lab, on)
    return lambda: lab.run(on, Job()).stamps[0] * 1000


def _pooled(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    (goal,) = TARGETS[name].goals
    with sdk_lab(lab, name, pace) as own, resident_runner(own, goal.on, pool=True) as ask:

        def ours() -> float:
            return float(checked(own, ask())["first_line"]) * 1000

        trials = {"ours": ours, goal.baseline: _first_line(own, goal.baseline)}
        return [interleave(name, trials, pace).whole()]


def _cold(lab: Lab, name: str, pace: Pace) -> list[Samples]:
    (goal,) = TARGETS[name].goals
    with sdk_lab(lab, name, pace) as own:
        trials = {on: _first_line(own, on) for on in (goal.on, goal.baseline)}
        return [interleave(name, trials, pace).whole()]


_GRAMINE = Target("openai agent, cold on gramine-direct", "at most", 1.6)

TARGETS = {
    "sdk-pool": Experiment(_pooled, on_sim("openai agent from a pool", 0.1, "runc")),
    "sdk-pool-native": Experiment(_pooled, on_sim("The same, against native", 0.1, "native")),
    "sdk-cold": Experiment(_cold, on_sim("openai agent, cold", 0.9, "podman")),
    "sdk-gramine": Experiment(_cold, Goal(_GRAMINE, "gramine-direct", "ms", "runc")),
}
