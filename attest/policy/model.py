"""A policy once read, and the facts that it judges. Nothing is allowed that no grant allows."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from attest.base.net.relayed import RelayRule
from attest.evidence.verifier import DEFAULT_TEE, Claims, OwnClaims, Terms
from attest.tpm.structures import PCR_COUNT

FORMAT = 1
_IMA_PCR = 10  # Linux extends it with every new file that it opens

# The audience of the token that /attest returns. No grant may name it, so that a token shown to
# another service is worth nothing here.
BROKER_AUDIENCE = "enclave-runner-broker"

NEEDS_TPM = ("hosts", "paired", "secure_boot", "steady_pcrs", "pcrs")

# What a grant's `waive` may hold. A budget's waiver ends in the name of its secret.
ANY_PLATFORM = "platforms"
NO_BUDGET = "budget:"
AUDIT_HOOK = "audit_hook"  # the host may learn more of the relay's refusals than their codes


class FormerRating(msgspec.Struct, frozen=True):
    """What the same quote earned under collateral that the broker has since replaced."""

    tcb_status: str
    advisories: tuple[str, ...]
    superseded: datetime  # by the broker's clock: when it took in the next edition


class Grant(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fields are the keys of a [[grant]] table. None sets no condition; an empty list denies."""

    agent: str
    why: str = ""
    secrets: tuple[str, ...] = ()
    relay: dict[str, RelayRule] = {}  # those of the secrets that are spent, and never released
    audiences: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # in its certificate, as a service
    callers: tuple[str, ...] = ()  # "agent:NAME" and "client:NAME"
    public: bool = False
    calls: tuple[str, ...] = ()  # the agents that it may call
    waive: tuple[str, ...] = ()  # what a hardware broker would otherwise demand

    measurements: tuple[str, ...] | None = None
    mrsigner: str | None = None  # SGX's own keys have these three fields
    product: int | None = None
    min_svn: int | None = None
    rooms: tuple[str, ...] = ()

    tcb: tuple[str, ...] = ("UpToDate",)
    advisories: tuple[str, ...] = ()
    tcb_grace: float = 30 * 86400.0  # seconds
    tcb_grace_until: datetime | None = None
    ppids: tuple[str, ...] | None = None

    tpm: bool = True
    hosts: tuple[str, ...] | None = None
    paired: bool = False
    secure_boot: bool = False
    steady_pcrs: tuple[int, ...] = tuple(index for index in range(PCR_COUNT) if index != _IMA_PCR)
    pcrs: dict[int, tuple[str, ...]] = {}

    expires: datetime | None = None
    job: bool = False
    max_leases: int | None = None
    renew: float = 60.0  # seconds
    lifetime: float = 300.0

    tee: str = DEFAULT_TEE
    terms: dict[str, Any] = {}  # the values of another TEE's own keys, which a file has inline

    @property
    def own_terms(self) -> Terms:
        """Every key that the grant sets and its TEE's verifier judges."""
        fields = {"mrsigner": self.mrsigner, "product": self.product, "min_svn": self.min_svn}
        return {key: value for key, value in fields.items() if value is not None} | self.terms

    def accepts(self, tcb_status: str | None, advisories: Iterable[str] | None) -> bool:
        """Whether it accepts this status, and every one of these advisories."""
        allowed = set(self.advisories)
        return tcb_status in self.tcb and advisories is not None and allowed.issuperset(advisories)

    def grace_ends(self, former: Iterable[FormerRating]) -> datetime | None:
        """Until when a platform whose rating was lowered may go by a former one, if it may."""
        accepted = (each for each in former if self.accepts(each.tcb_status, each.advisories))
        ends = [rating.superseded + timedelta(seconds=self.tcb_grace) for rating in accepted]
        if ends and self.tcb_grace_until:
            ends.append(self.tcb_grace_until)
        return max(ends, default=None)


class Policy(msgspec.Struct, frozen=True):
    """The grants, in the order of their file."""

    grants: tuple[Grant, ...] = ()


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
