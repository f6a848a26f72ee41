"""What today's collateral says of a platform: when it attests, and again while its leases last."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from attest.broker.store.platforms import sample_of
from attest.broker.store.schema import Queries, Store
from attest.errors import Problem, Refused, Unavailable, Withheld
from attest.evidence.verifier import (
    Claims,
    CollateralSource,
    Unverified,
    VendorCollateral,
    Verifier,
    tee_suffix,
)
from attest.policy import Facts, FormerRating
from attest.tees import TEES

MAX_VERDICTS = 256
_VERDICT_KEPT = timedelta(seconds=60)  # under unchanged collateral; a certificate may yet expire
_COLLATERAL_LACKING = ("no-collateral", "collateral-expired", "collateral-not-yet-valid")
_LACKING = "The broker has no current collateral for {}."
_SEE_COLLATERAL = "The owner checks `enclave broker collateral list`, and the broker's logs."

_Status = tuple[str, tuple[str, ...]]  # a TCB status, and its advisories


class Rating(NamedTuple):
    """How today's collateral rates a platform, and how superseded collateral did."""

    tcb_status: str
    advisories: tuple[str, ...]
    former_ratings: tuple[FormerRating, ...]

    def applied_to(self, facts: Facts) -> Facts:
        """The facts, with this rating in place of their own."""
        return replace(facts, **self._asdict())


class Appraisal(NamedTuple):
    """Evidence that was verified, and what it was verified with."""

    claims: Claims
    rating: Rating
    platform: str  # the same for all evidence that differs only in its workload
    quote: bytes
    collateral: VendorCollateral


class _Verdict(NamedTuple):
    claimed: Unverified
    collateral: VendorCollateral
    at: datetime
    outcome: Rating | tuple[str, str, str]  # or a refusal's code, cause and remedy

    def require(self) -> Rating:
        if isinstance(self.outcome, Rating):
            return self.outcome
        raise Refused(*self.outcome)


class Platforms:
    """Joins each TEE's verifier to its collateral, and remembers recent verdicts."""

    def __init__(
        self, store: Store, collateral: Callable[[Queries, str], CollateralSource]
    ) -> None:
        self._store, self._collateral = store, collateral
        self._verifiers: dict[str, Verifier] = {}
        self._verdicts: dict[str, _Verdict] = {}

    def trust(self, tee: str, root: bytes) -> None:
        """Judge a TEE's evidence under this root from now on."""
        self._verifiers = self._verifiers | {tee: TEES[tee].verifier(root)}  # others may be reading

    def verifier(self, tee: str) -> Verifier:
        """The verifier under this broker's root for a TEE, or else a refusal."""
        if tee not in self._verifiers:
            kinds = ", ".join(self._verifiers).upper()
            raise Refused("unsupported-tee", f"This broker releases secrets to {kinds} only.")
        return self._verifiers[tee]

    async def verify(
        self, tee: str, raw: bytes, report_data: bytes, source: CollateralSource, at: datetime
    ) -> Appraisal:
        """Appraise new evidence, which must cover `report_data`. `source` must be newly read."""
        claimed = self.verifier(tee).parse(raw)
        collateral = await _obtain(source, claimed, at)
        claims = self.verifier(tee).verify(raw, report_data, collateral, at)
        rating = self._rating(tee, raw, claimed, source, (claims.tcb_status, claims.advisories))
        # Only once it has passed, so that a forged signature cannot condemn a real platform.
        platform = claimed.platform_digest.hex() + tee_suffix(tee)
        self._remember(platform, _Verdict(claimed, collateral, at, rating))
        return Appraisal(claims, rating, platform, raw, collateral)

    async def rate(self, tee: str, platform: str, at: datetime) -> Rating:
        """Rate a platform now, by its kept sample. Anyone may ask, so answers are reused."""
        verdict, source = self._recent(platform, at), await self._source(tee)
        if not (verdict and verdict.collateral == await _obtain(source, verdict.claimed, at)):
            sample = await self._store.read(lambda db: sample_of(db, platform))
            verdict = await self._judge_again(tee, sample, at)
            self._remember(platform, verdict)
        return verdict.require()

    async def rate_quote(self, tee: str, raw: bytes, at: datetime) -> Rating:
        """Rate a platform now, by evidence that `verify` once accepted."""
        return (await self._judge_again(tee, raw, at)).require()

    def rate_at_once(self, db: Queries, tee: str, platform: str, at: datetime) -> Rating | None:
        """As `rate`, within a transaction, if there is an answer to reuse."""
        verdict = self._recent(platform, at)
        if verdict and verdict.collateral == self._collateral(db, tee).at_hand(verdict.claimed, at):
            return verdict.require()
        return None

    async def refresh(self, at: datetime) -> list[Problem]:
        """Fetch every TEE's collateral that is due, and return what failed."""
        sources = [await self._source(tee) for tee in self._verifiers if not TEES[tee].shares]
        return [problem for source in sources for problem in await source.refresh(at)]

    async def _source(self, tee: str) -> CollateralSource:
        self.verifier(tee)  # a stored lease may be of a TEE that this process lacks
        return await self._store.read(lambda db: self._collateral(db, tee))

    def _recent(self, platform: str, at: datetime) -> _Verdict | None:
        verdict = self._verdicts.get(platform)
        return verdict if verdict and abs(at - verdict.at) < _VERDICT_KEPT else None

    async def _judge_again(self, tee: str, raw: bytes, at: datetime) -> _Verdict:
        claimed, source = self.verifier(tee).parse(raw), await self._source(tee)
        collateral = await _obtain(source, claimed, at)
        try:
            today = self.verifier(tee).rate(raw, collateral, at)
        except Refused as refusal:
            return _Verdict(claimed, collateral, at, (refusal.code, refusal.cause, refusal.remedy))
        return _Verdict(claimed, collateral, at, self._rating(tee, raw, claimed, source, today))

    def _rating(
        self, tee: str, raw: bytes, claimed: Unverified, source: CollateralSource, today: _Status
    ) -> Rating:
        """Only evidence that today's collateral verifies gets here, so revocation has no grace."""
        former = []
        for superseded, collateral in () if today == ("UpToDate", ()) else source.former(claimed):
            with suppress(Refused):  # the platform's certificate may be newer than that edition
                then = self.verifier(tee).rate(raw, collateral, max(superseded, claimed.certified))
                if then != today:
                    former.append(FormerRating(*then, superseded))
        return Rating(*today, tuple(former))

    def _remember(self, platform: str, verdict: _Verdict) -> None:
        self._verdicts.pop(platform, None)
        self._verdicts[platform] = verdict
        if len(self._verdicts) > MAX_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]


async def _obtain(source: CollateralSource, claimed: Unverified, at: datetime) -> VendorCollateral:
    """Anyone can cause a failure here, so its message must not name the owner's service."""
    try:
        return await source.get(claimed, at)
    except Refused as refusal:
        if refusal.code not in _COLLATERAL_LACKING:
            raise
        raise Withheld(refusal, _LACKING.format(claimed.family), _SEE_COLLATERAL) from None
    except Unavailable as outage:
        _log_once(outage.cause)
        raise Unavailable(_LACKING.format(claimed.family), _SEE_COLLATERAL) from None


@functools.lru_cache(maxsize=MAX_VERDICTS)
def _log_once(cause: str) -> None:
    logging.getLogger("attest.broker").warning("%s", cause)
