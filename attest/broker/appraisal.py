"""What today's collateral says of a platform: when it attests, and again while its leases last."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from attest.broker.store.platforms import sample_of
from attest.broker.store.schema import Queries, Store
from attest.collateral import CollateralCache
from attest.errors import Refused, Unavailable, Withheld
from attest.policy import Facts, FormerRating
from attest.sgx import (
    ANY_TCB,
    Collateral,
    QuoteVerifier,
    UnverifiedQuote,
    VerifiedQuote,
    parse_quote,
)

MAX_VERDICTS = 256
_VERDICT_KEPT = timedelta(seconds=60)  # under unchanged collateral; a certificate may yet expire
_COLLATERAL_LACKING = ("no-collateral", "collateral-expired", "collateral-not-yet-valid")
_SEE_COLLATERAL = "The owner checks `enclave broker collateral list`, and the broker's logs."

_log = logging.getLogger("attest.broker")


class RatedQuote(VerifiedQuote, frozen=True, kw_only=True):
    """A verified quote, with the other ratings that it had under superseded collateral."""

    former_ratings: tuple[FormerRating, ...]

    def rate(self, facts: Facts) -> Facts:
        """The facts, with this quote's ratings in place of their own."""
        return msgspec.structs.replace(
            facts,
            tcb_status=self.tcb_status,
            advisories=self.advisory_ids,
            former_ratings=self.former_ratings,
        )


class Sample(NamedTuple):
    """A verified quote, which stands for all that differ from it only in workload and data."""

    platform: str  # the digest of the rest
    quote: bytes
    collateral: Collateral  # that it was appraised with


class _Verdict(NamedTuple):
    claimed: UnverifiedQuote
    collateral: Collateral
    at: datetime
    outcome: RatedQuote | tuple[str, str, str]  # or a refusal's words

    def require(self) -> RatedQuote:
        if isinstance(self.outcome, tuple):
            raise Refused(*self.outcome)
        return self.outcome


class Platforms:
    def __init__(
        self, store: Store, root: bytes, collateral: Callable[[Queries], CollateralCache]
    ) -> None:
        self._store, self._collateral = store, collateral
        self._verifier = QuoteVerifier(root)
        self._verdicts: dict[str, _Verdict] = {}

    async def verify(self, raw: bytes, at: datetime) -> tuple[RatedQuote, Sample]:
        verdict = await self._appraise(raw, at)
        # Only once it has passed, so that a forged signature cannot condemn a real platform.
        quote, platform = verdict.require(), verdict.claimed.platform_digest.hex()
        self._remember(platform, verdict)
        return quote, Sample(platform, raw, verdict.collateral)

    async def rate(self, platform: str, at: datetime) -> RatedQuote:
        """A kept sample, appraised now. Anyone may ask, so answers are reused."""
        verdict = self._recent(platform, at)
        cache = await self._store.read(self._collateral)
        if not (verdict and verdict.collateral == await _obtain(cache, verdict.claimed, at)):
            sample = await self._store.read(lambda db: sample_of(db, platform))
            verdict = await self._appraise(sample, at)
            self._remember(platform, verdict)
        return verdict.require()

    def rate_at_once(self, db: Queries, platform: str, at: datetime) -> RatedQuote | None:
        """As `rate`, within a transaction, if there is an answer to reuse."""
        verdict = self._recent(platform, at)
        if verdict and verdict.collateral == self._collateral(db).at_hand(verdict.claimed, at):
            return verdict.require()
        return None

    def _recent(self, platform: str, at: datetime) -> _Verdict | None:
        verdict = self._verdicts.get(platform)
        return verdict if verdict and abs(at - verdict.at) < _VERDICT_KEPT else None

    async def _appraise(self, raw: bytes, at: datetime) -> _Verdict:
        claimed = parse_quote(raw)
        if claimed.tee != "sgx":
            raise Refused("unsupported-tee", "This broker releases secrets to SGX enclaves only.")
        cache = await self._store.read(self._collateral)
        collateral = await _obtain(cache, claimed, at)
        try:
            # Each grant has its own accepted statuses, so the policy judges the one found here.
            quote = self._verifier.verify(raw, collateral, at=at, accept_tcb=ANY_TCB)
        except Refused as refusal:
            return _Verdict(claimed, collateral, at, (refusal.code, refusal.cause, refusal.remedy))
        former = self._former_ratings(raw, claimed, cache, quote)
        rated = RatedQuote(**msgspec.structs.asdict(quote), former_ratings=former)
        return _Verdict(claimed, collateral, at, rated)

    def _former_ratings(
        self, raw: bytes, claimed: UnverifiedQuote, cache: CollateralCache, quote: VerifiedQuote
    ) -> tuple[FormerRating, ...]:
        """Only for a quote that today's collateral verifies, so a revocation has no grace."""
        today = (quote.tcb_status, quote.advisory_ids)
        if today == ("UpToDate", ()):
            return ()
        issued = claimed.pck.certificates[0].not_valid_before_utc  # it may have been issued again
        ratings = []
        for superseded, edition in cache.superseded(claimed.family):
            with suppress(Refused):
                then = self._verifier.verify(
                    raw, edition.collateral, at=max(superseded, issued), accept_tcb=ANY_TCB
                )
                if (then.tcb_status, then.advisory_ids) != today:
                    ratings.append(FormerRating(then.tcb_status, then.advisory_ids, superseded))
        return tuple(ratings)

    def _remember(self, platform: str, verdict: _Verdict) -> None:
        self._verdicts.pop(platform, None)
        self._verdicts[platform] = verdict
        if len(self._verdicts) > MAX_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]


async def _obtain(cache: CollateralCache, claimed: UnverifiedQuote, at: datetime) -> Collateral:
    """A failure names the owner's collateral service, and any stranger can bring one about."""
    try:
        return await cache.get(claimed, at)
    except Refused as refusal:
        if refusal.code not in _COLLATERAL_LACKING:
            raise
        raise Withheld(refusal, _lacking(claimed), _SEE_COLLATERAL) from None
    except Unavailable as outage:
        _log_once(outage.cause)
        raise Unavailable(_lacking(claimed), _SEE_COLLATERAL) from None


def _lacking(claimed: UnverifiedQuote) -> str:
    return f"The broker has no current collateral for {claimed.family}."


@functools.lru_cache(maxsize=MAX_VERDICTS)
def _log_once(cause: str) -> None:
    _log.warning("%s", cause)
