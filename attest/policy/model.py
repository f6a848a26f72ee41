"""A policy once read. Nothing is allowed that no grant allows."""

from datetime import datetime
from typing import Any

import msgspec

from attest.base.net.relayed import RelayRule
from attest.evidence.verifier import DEFAULT_TEE, Terms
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


class Grant(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fields are the keys of a [[grant]] table. None sets no condition; an empty list denies."""

    agent: str
    why: str = ""
    secrets: tuple[str, ...] = ()
    relay: dict[str, RelayRule] = {}  # those of the secrets that are spent, and never released
    audiences: tuple[str, ...] = ()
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


class Policy(msgspec.Struct, frozen=True):
    """The grants, in the order of their file."""

    grants: tuple[Grant, ...] = ()
