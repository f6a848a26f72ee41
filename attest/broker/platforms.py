"""What today's collateral says of a platform: when it attests, and again while its leases last."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

from attest.broker.store import Queries, Store
from attest.collateral import CollateralCache
from attest.errors import Refused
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


class Sample(NamedTuple):
    """A verified quote, which stands for all that differ from it only in workload and data."""

    platform: str  # the digest of the rest
    quote: bytes
    collateral: Collateral  # that it was appraised with

    def keep(self, db: Queries) -> None:
        db.run("INSERT INTO samples VALUES (?, ?) ON CONFLICT DO NOTHING", *self[:2])


class _Verdict(NamedTuple):
    claimed: UnverifiedQuote
    collateral: Collateral
    at: datetime
    outcome: VerifiedQuote | tuple[str, str, str]  # or a refusal's words

    def require(self) -> VerifiedQuote:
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

    async def verify(self, raw: bytes, at: datetime) -> tuple[VerifiedQuote, Sample]:
        verdict = await self._appraise(raw, at)
        # Only once it has passed, so that a forged signature cannot condemn a real platform.
        quote, platform = verdict.require(), verdict.claimed.platform_digest.hex()
        self._remember(platform, verdict)
        return quote, Sample(platform, raw, verdict.collateral)

    async def rate(self, platform: str, at: datetime) -> VerifiedQuote:
        """A kept sample, appraised now. Anyone may ask, so answers are reused."""
        verdict = self._recent(platform, at)
        if not (verdict and verdict.collateral == await self._collateral_for(verdict.claimed, at)):
            row = await self._store.read(
                lambda db: db.one("SELECT quote FROM samples WHERE platform = ?", platform)
            )
            verdict = await self._appraise(bytes(row[0]) if row else b"", at)
            self._remember(platform, verdict)
        return verdict.require()

    def rate_at_once(self, db: Queries, platform: str, at: datetime) -> VerifiedQuote | None:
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
        collateral = await self._collateral_for(claimed, at)
        try:
            # Each grant has its own accepted statuses, so the policy judges the one found here.
            quote = self._verifier.verify(raw, collateral, at=at, accept_tcb=ANY_TCB)
        except Refused as refusal:
            return _Verdict(claimed, collateral, at, (refusal.code, refusal.cause, refusal.remedy))
        return _Verdict(claimed, collateral, at, quote)

    async def _collateral_for(self, claimed: UnverifiedQuote, at: datetime) -> Collateral:
        return await (await self._store.read(self._collateral)).get(claimed, at)

    def _remember(self, platform: str, verdict: _Verdict) -> None:
        self._verdicts.pop(platform, None)
        self._verdicts[platform] = verdict
        if len(self._verdicts) > MAX_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
