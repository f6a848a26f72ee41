"""Finds regressions. It compares ratios, not times, so a faster or busier machine cancels out."""

from attest.errors import BadInput
from enclave.bench.results import Results, Row

TOLERANCE = 1.05


def check_comparable(old: Results, agent: str | None, quick: bool) -> None:
    """Refuse old results that are of another agent, or of workloads of another size."""
    if old.agent != agent:
        raise BadInput(
            f"The old results are of {old.agent or 'the built-in suite'}.",
            "Compare two benchmarks of one agent.",
        )
    if old.quick != quick:
        raise BadInput(
            f"The old results were measured {'with' if old.quick else 'without'} --quick.",
            "Measure both in the same way: the workloads' sizes differ.",
        )


def regressions(old: Results, new: Results) -> list[str]:
    """Describe each of our own rows that got worse. A peer that got slower is ignored."""
    check_comparable(old, new.agent, new.quick)
    before = {(r.measure, r.on): r for r in (*old.rows, *old.targets) if r.ours and r.samples}
    pairs = [
        (was, now)
        for now in (*new.rows, *new.targets)
        if (was := before.get((now.measure, now.on))) and _alike(was, now)
    ]
    if not pairs:
        raise BadInput(
            "The two benchmarks share no row of a backend, measured against one baseline.",
            "Measure both with the same options, on machines that have the same containers.",
        )
    changes = ((now, _worsening(was, now)) for was, now in pairs)
    return [f"{now.measure} on {now.on}: {change}" for now, change in changes if change]


def _alike(was: Row, now: Row) -> bool:
    if now.status != "measured":
        return now.status == "failed"
    return was.baseline == now.baseline and bool((was.ratio and now.ratio) or now.target)


def _worsening(was: Row, now: Row) -> str | None:
    if now.status == "failed":
        return f"it ran before, and now fails: {now.why}"
    if not (was.ratio and now.ratio):
        return "it met its target, and now misses it" if was.met and not now.met else None
    if now.target and now.target.relation == "at least":
        apart = now.ratio.high * TOLERANCE < was.ratio.low
    else:
        apart = now.ratio.low > was.ratio.high * TOLERANCE
    change = f"from {was.ratio.median:.2f}x to {now.ratio.median:.2f}x {now.baseline}"
    return change if apart else None
