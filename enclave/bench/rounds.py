"""Interleaved rounds, so that drift affects all trials alike, and distribution-free statistics."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

MAX_ROUNDS = 1000
LEAST_ROUNDS = 3
CONFIDENCE = 0.95

Sample = TypeVar("Sample")


class Failed(Exception):
    """A trial gave a wrong result, or none."""


class Pace(msgspec.Struct, frozen=True):
    """How many rounds to take, and where to report progress."""

    rounds: int
    quick: bool = False  # smaller workloads
    seconds: float | None = None  # past LEAST_ROUNDS, begin no round that would end after this
    progress: Callable[[str], None] = lambda _: None
    warm_up: bool = True


class Taken(msgspec.Struct, Generic[Sample]):
    """Each trial's samples, or why it failed. The nth samples of all trials are from one round."""

    samples: dict[str, list[Sample]]
    failures: dict[str, str] = {}

    def whole(self) -> dict[str, list[Sample]]:
        """The samples, if no trial failed."""
        if self.failures:
            raise Failed("; ".join(f"{name}: {why}" for name, why in self.failures.items()))
        return self.samples


def interleave(title: str, trials: Mapping[str, Callable[[], Sample]], pace: Pace) -> Taken[Sample]:
    """Go through the trials in the order given, and then in shuffled orders.

    A trial that fails once loses all its samples, so that a failure never counts as fast.
    """
    taken: Taken[Sample] = Taken({name: [] for name in trials})
    order = random.Random(0)  # noqa: S311 (no secret)
    began = time.monotonic()
    for done, number in enumerate(range(0 if pace.warm_up else 1, pace.rounds + 1)):
        elapsed = time.monotonic() - began
        if pace.seconds and number > LEAST_ROUNDS and elapsed + elapsed / done > pace.seconds:
            break
        names = list(taken.samples)
        for name in order.sample(names, len(names)) if done else names:
            stage = f"round {number} of {pace.rounds}" if number else "warm-up"
            pace.progress(f"{title}: {stage}, {name}")
            try:
                sample = trials[name]()
            except Failed as failure:
                del taken.samples[name]
                taken.failures[name] = str(failure)
            else:
                if number:
                    taken.samples[name].append(sample)
    return taken


class Ratio(msgspec.Struct, frozen=True):
    """A median ratio, with its confidence interval."""

    median: float
    low: float
    high: float
    confidence: float  # below CONFIDENCE with fewer than six rounds


def percentile(values: Sequence[float], share: float) -> float:
    """The percentile by nearest rank, which is always one of the values."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def paired_ratio(values: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The median of each round's ratio, with the sign test's exact interval.

    Pairing by round cancels whatever slowed the machine during that round.
    """
    ratios = sorted(a / b for a, b in zip(values, baseline, strict=True))
    trimmed = 0
    while _coverage(len(ratios), trimmed + 1) >= CONFIDENCE:
        trimmed += 1
    return Ratio(
        statistics.median(ratios),
        ratios[trimmed],
        ratios[-1 - trimmed],
        _coverage(len(ratios), trimmed),
    )


def _coverage(count: int, trimmed: int) -> float:
    """The chance that the true median lies among the values left once each end loses `trimmed`."""
    return 1 - 2 * sum(math.comb(count, n) for n in range(trimmed + 1)) / (1 << count)
