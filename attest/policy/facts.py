"""What a decision rests on: the attester's request, and what its verified quotes show."""

import json
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from attest.evidence.verifier import DEFAULT_TEE, Claims, OwnClaims
from attest.policy.grace import FormerRating


class TpmFacts(msgspec.Struct, frozen=True, kw_only=True):
    """A quote by a key that is not enrolled proves nothing, and leaves every field empty."""

    host: str | None = None
    approved: bool = False
    ppid: str | None = None  # the platform that the host named when it enrolled
    pcrs: dict[int, str] = {}  # SHA-256 bank, only those that the quote covers
    secure_boot: bool | None = None
    changed_pcrs: tuple[int, ...] = ()  # since the lease began


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """All that a policy may judge of one attestation. A claim that is None denies."""

    # What the attester asks for.
    agent: str
    secrets: tuple[str, ...] = ()
    job: str | None = None  # the broker checks it before it asks the policy
    # What its verified quotes show.
    measurement: str | None = None
    mrsigner: str | None = None  # SGX's own claims are stored in these three
    product: int | None = None
    svn: int | None = None
    tcb_status: str | None = None
    advisories: tuple[str, ...] | None = None
    former_ratings: tuple[FormerRating, ...] = ()  # those that differ from today's
    ppid: str | None = None
    tpm: TpmFacts | None = None
    # The agent's other live leases when this one began, counted up to its highest cap.
    competing_leases: int | None = None
    # Stored only for another TEE than the default. Read `tee` and `own_claims` instead.
    named_tee: str | UnsetType = msgspec.field(default=UNSET, name="tee")
    other_claims: dict[str, Any] | UnsetType = msgspec.field(default=UNSET, name="claims")

    @property
    def tee(self) -> str:
        """The kind of TEE whose evidence this was."""
        return DEFAULT_TEE if self.named_tee is UNSET else self.named_tee

    @property
    def own_claims(self) -> OwnClaims:
        """What only this kind of TEE shows, for its own policy keys to judge."""
        if self.tee != DEFAULT_TEE:
            return self.other_claims or {}
        return {"mrsigner": self.mrsigner, "product": self.product, "svn": self.svn}

    def with_claims(self, tee: str, claims: Claims) -> "Facts":
        """These facts, with what the TEE's verifier found."""
        shown = ("measurement", "ppid", "tcb_status", "advisories")
        own = claims.own
        if tee != DEFAULT_TEE:  # as the store will give them back, so that judgements agree
            own = {"named_tee": tee, "other_claims": json.loads(msgspec.json.encode(own))}
        return replace(self, **{name: getattr(claims, name) for name in shown}, **own)

    @property
    def host(self) -> str | None:
        """The name of the enrolled and approved host whose TPM answered."""
        return self.tpm.host if self.tpm and self.tpm.approved else None
