"""What a decision rests on: the attester's request, and what its verified quotes show."""

import msgspec

from attest.policy.grace import FormerRating


class TpmFacts(msgspec.Struct, frozen=True, kw_only=True):
    """A quote by a key that is not enrolled proves nothing, and leaves every field empty."""

    host: str | None = None
    approved: bool = False
    ppid: str | None = None  # the SGX platform that the host named when it enrolled
    pcrs: dict[int, str] = {}  # SHA-256 bank, only those that the quote covers
    secure_boot: bool | None = None
    changed_pcrs: tuple[int, ...] = ()  # since the lease began


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    # What the attester asks for.
    agent: str
    secrets: tuple[str, ...] = ()
    job: str | None = None  # the broker checks it before it asks the policy
    # What its verified quotes show.
    measurement: str | None = None
    mrsigner: str | None = None
    product: int | None = None
    svn: int | None = None
    tcb_status: str | None = None
    advisories: tuple[str, ...] | None = None
    former_ratings: tuple[FormerRating, ...] = ()  # those that differ from today's
    ppid: str | None = None
    tpm: TpmFacts | None = None
    # The agent's other live leases when this one began, counted up to its highest cap.
    competing_leases: int | None = None

    @property
    def host(self) -> str | None:
        return self.tpm.host if self.tpm and self.tpm.approved else None
