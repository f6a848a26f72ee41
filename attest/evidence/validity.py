"""What every vendor's certificates and revocation lists share: dates, and being unreadable."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from attest.errors import BadInput, Refused

# `cryptography` parses lazily, so any use of an untrusted certificate may raise these.
_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    RecursionError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


class Period(NamedTuple):
    """When something holds: from `start`, until just before `end`."""

    what: str
    start: datetime
    end: datetime

    def require(self, at: datetime) -> None:
        if at < self.start:
            raise Refused(
                "collateral-not-yet-valid",
                f"The {self.what} is dated {self.start.isoformat()}, "
                f"in the future as of {at.isoformat(timespec='seconds')}.",
                "Check the clock, or use the collateral that was current then.",
            )
        if at >= self.end:
            raise Refused(
                "collateral-expired",
                f"The {self.what} expired at {self.end.isoformat()}.",
                "Get fresh collateral.",
            )


class Dated:
    """Something that holds only while each of its `periods` does."""

    periods: Sequence[Period]

    @property
    def expires(self) -> datetime:
        return min(period.end for period in self.periods)

    def is_current(self, at: datetime) -> bool:
        return all(period.start <= at < period.end for period in self.periods)

    def require_current(self, at: datetime) -> None:
        for period in self.periods:
            period.require(at)


def require_time_zone(at: datetime) -> None:
    """Raise BadInput for a time that cannot be compared with a certificate's."""
    if at.utcoffset() is None:
        raise BadInput("The time of verification has no time zone.", "Use datetime.now(UTC).")


@contextmanager
def reading(what: str, code: str) -> Iterator[None]:
    """Turn a parser's complaint about `what` into a refusal."""
    try:
        yield
    except _UNREADABLE as error:
        raise Refused(code, f"Cannot read {what}: {str(error).rstrip('.')}.") from None
