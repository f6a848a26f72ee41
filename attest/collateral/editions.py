"""Which collateral is the newest. Pure.

Families share parts: all have one root CRL, and many one PCK CRL or QE identity. A newer edition
of a part replaces the older in every family, so a revocation learnt for one holds for all.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from attest.errors import Refused
from attest.sgx import Collateral
from attest.sgx.endorsements import Endorsements, Part

_REMEDY = "Older collateral may hide a flaw or a revocation. Get the current edition."


class _Rated(msgspec.Struct, rename="camel"):
    tcb_levels: object = None


def tcb_levels(collateral: Collateral) -> list[_Rated]:
    """Its ratings, which stay the same when Intel merely signs an evaluation afresh."""
    documents = (collateral.tcb_info, collateral.qe_identity)
    return [msgspec.json.decode(document, type=_Rated) for document in documents]


def newest(own: Endorsements, held: Sequence[Endorsements]) -> Collateral:
    """`own`, with each part for which `held` has a later edition replaced by that."""
    fields: dict[str, Any] = {}
    for part in own.parts:
        source, _ = max([(own, part), *_rivals(part, own, held)], key=lambda pair: pair[1].edition)
        fields |= {name: getattr(source.collateral, name) for name in part.fields}
    return Collateral(**fields)


def refuse_rollback(offered: Endorsements, held: Sequence[Endorsements]) -> None:
    """Refuse an older TCB evaluation, and collateral that has older parts and no newer one."""
    older, newer = [], []
    for part in offered.parts:
        rivals = [rival for _, rival in _rivals(part, offered, held)]
        best = max(rivals, key=lambda rival: rival.edition, default=None)
        if best is None or part.edition > best.edition:
            newer.append(part)
        elif part in (offered.tcb_info, offered.qe_identity) and part.number < best.number:
            raise _superseded(offered, part, best.number)
        elif part.edition < best.edition:
            older.append(part.period.what)
    if offered.tcb_info in newer:
        # Intel numbers an evaluation alike for every family, so one family's dates the others'.
        revoked = _revoked(offered, held)
        peers = [other.tcb_info for other in held if other.family.tee == offered.family.tee]
        latest = max((p.number for p in peers if p.signer.serial_number not in revoked), default=0)
        if offered.evaluation < latest:
            raise _superseded(offered, offered.tcb_info, latest)
    if older and not newer:
        raise Refused(
            "collateral-rollback",
            f"For {offered.family}, a later edition is already known of: {', '.join(older)}.",
            _REMEDY,
        )


def _superseded(offered: Endorsements, part: Part, known: int) -> Refused:
    return Refused(
        "collateral-rollback",
        f"The {part.period.what} offered for {offered.family} is from TCB evaluation "
        f"{part.number}, but evaluation {known} is already known.",
        _REMEDY,
    )


def _revoked(own: Endorsements, held: Sequence[Endorsements]) -> frozenset[int]:
    """What a revoked key signed does not count, or a stolen one could outbid Intel for ever."""
    return own.revoked_signers.union(*(other.revoked_signers for other in held))


def _rivals(
    part: Part, own: Endorsements, held: Sequence[Endorsements]
) -> list[tuple[Endorsements, Part]]:
    revoked = _revoked(own, held)
    return [
        (other, rival)
        for other in held
        for rival in other.parts
        if rival.scope == part.scope and rival.signer.serial_number not in revoked
    ]
