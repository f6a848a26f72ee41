"""Medians, percentiles and ratios. Nothing here assumes that times are normally distributed."""

import math
import statistics
from collections.abc import Sequence

import msgspec

CONFIDENCE = 0.95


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
