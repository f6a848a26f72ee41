"""Editions of collateral whose ratings a later one has changed. A grace is counted from these."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from attest.sgx import Collateral
from attest.sgx.endorsements import Endorsements

_PREFIX = "superseded/"


class Superseded(NamedTuple):
    """Collateral that was in force until `at`."""

    at: datetime
    endorsements: Endorsements

    @property
    def key(self) -> str:
        """Its name in storage."""
        return f"{_PREFIX}{'/'.join(self.endorsements.family)}/{self.at.isoformat()}"


class _Rated(msgspec.Struct, rename="camel"):
    tcb_levels: object = None


def superseded_at(key: str) -> datetime | None:
    """The time in a name that `Superseded.key` gave, or None for collateral in force."""
    return datetime.fromisoformat(key.rpartition("/")[2]) if key.startswith(_PREFIX) else None


def rates_alike(one: Collateral, other: Collateral) -> bool:
    """Whether both have the same TCB levels, as when Intel merely signs an evaluation afresh."""
    return _levels(one) == _levels(other)


def _levels(collateral: Collateral) -> list[_Rated]:
    documents = (collateral.tcb_info, collateral.qe_identity)
    return [msgspec.json.decode(document, type=_Rated) for document in documents]
