"""The time that a platform has to catch up, after its vendor has lowered its rating."""

from collections.abc import Iterable
from datetime import datetime, timedelta

import msgspec

from attest.policy.model import Grant


class FormerRating(msgspec.Struct, frozen=True):
    """What the same quote earned under collateral that the broker has since replaced."""

    tcb_status: str
    advisories: tuple[str, ...]
    superseded: datetime  # by the broker's clock: when it took in the next edition


def accepts(grant: Grant, tcb_status: str | None, advisories: Iterable[str] | None) -> bool:
    """Whether the grant accepts this status, and every one of these advisories."""
    return (
        tcb_status in grant.tcb
        and advisories is not None
        and set(advisories) <= set(grant.advisories)
    )


def grace_ends(grant: Grant, former: Iterable[FormerRating]) -> datetime | None:
    """Until when the grant goes by a former rating, or None if it accepts none of them."""
    ends = [
        rating.superseded + timedelta(seconds=grant.tcb_grace)
        for rating in former
        if accepts(grant, rating.tcb_status, rating.advisories)
    ]
    if ends and grant.tcb_grace_until:
        ends.append(grant.tcb_grace_until)
    return max(ends, default=None)
