"""What a receipt says. Fields are grouped by who vouches for them.

Unknown members are ignored, as in-toto asks. A change of meaning needs a new FORMAT.
"""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from attest.evidence.verifier import DEFAULT_TEE, Verifier
from attest.tees import tee_named

FORMAT = 1

MAX_RECEIPT_BYTES = 16 * 2**20
MAX_CALLS = 1000  # listed; the rest are counted
MAX_NAMES = 256  # of models, and of tools; the calls of the rest are totalled under no name
MAX_FILES = 256

Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Text = Annotated[str, Meta(max_length=1024)]
Digests = Annotated[dict[Text, Sha256], Meta(max_length=MAX_FILES)]
Moment = Annotated[datetime, Meta(tz=True)]


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """The run's first attestation as the broker received it, and what it was appraised with."""

    nonce: str
    key: dict[str, str]  # KBS's tee-pubkey
    additional_evidence: str  # holds the TPM's quote, key and event log, and the guest's request
    quote: bytes = msgspec.field(name="sgx_quote")  # the format's name for any TEE's evidence
    collateral: Any  # of the verifier's `collateral_type`
    named_tee: str | UnsetType = msgspec.field(default=UNSET, name="tee")  # see stored_tee

    def __post_init__(self) -> None:
        typed = msgspec.convert(self.collateral, self.verifier.collateral_type)
        msgspec.structs.force_setattr(self, "collateral", typed)

    @property
    def verifier(self) -> type[Verifier]:
        """The verifier of the TEE that made this evidence."""
        return tee_named(self.named_tee or DEFAULT_TEE).verifier


class EnrolledHost(msgspec.Struct, frozen=True, kw_only=True):
    """The host whose TPM quoted."""

    name: str
    ek: Sha256  # each key is named by the digest of its SubjectPublicKeyInfo
    ak: Sha256


class RelayedCall(msgspec.Struct, frozen=True, kw_only=True):
    """One call that the relay made, or refused, for the run."""

    time: Moment
    secret: str
    host: str
    method: str | None
    path: str | None  # withheld if the job is private: the host carries the receipt
    status: int | None = None  # the upstream's, if it answered
    sent: int = 0  # bytes
    received: int = 0
    refusal: str | None = None  # its code
    model: str | None = None  # these two are withheld as the path is
    tool: str | None = None
    tokens: int | None = None  # that it was charged, if the relay metered it
    approval: str | None = None  # the id of the one on which it waited


class ModelUse(msgspec.Struct, frozen=True):
    """The tokens of all of the run's calls to one model, by the provider's own reports."""

    secret: str
    model: str | None  # None for those whose names are withheld, or past MAX_NAMES
    calls: int
    input_tokens: int  # with those read from a cache, or written to it
    output_tokens: int  # with thoughts
    unreported_tokens: int  # an upper bound, for replies that were cut or reported no usage


class ToolUse(msgspec.Struct, frozen=True):
    """How often the run called one tool of an MCP server."""

    secret: str
    tool: str | None  # as ModelUse.model
    calls: int


class HeldCall(msgspec.Struct, frozen=True, kw_only=True):
    """A call that waited for the owner, and who answered."""

    id: str
    time: Moment
    secret: str
    host: str
    method: str
    path: str | None  # these two are withheld if the job is private
    tool: str | None
    digest: Sha256  # of a salt and then the request's text, as `broker approvals --json` gave them
    approved: bool | None  # None if nobody answered
    decided_by: str | None
    decided: Moment | None
    sent: bool


class Seen(msgspec.Struct, frozen=True, kw_only=True):
    """What the broker saw, checked or did itself. Times are by its clock."""

    broker: Sha256  # its identity's fingerprint
    simulated: bool
    lease: str
    job: str | None = None
    agent: str
    measurement: Sha256
    tcb_status: str
    advisories: tuple[str, ...] = ()
    host: EnrolledHost | None = None  # None unless an enrolled, approved TPM quoted
    policy_version: int  # that admitted the first attestation
    released: tuple[str, ...] = ()  # secrets whose values went into the enclave
    calls: Annotated[tuple[RelayedCall, ...], Meta(max_length=MAX_CALLS)] = ()
    calls_unlisted: int = 0
    models: tuple[ModelUse, ...] = ()  # these two cover the unlisted calls as well
    tools: tuple[ToolUse, ...] = ()
    approvals: Annotated[tuple[HeldCall, ...], Meta(max_length=MAX_CALLS)] = ()
    approvals_unlisted: int = 0
    started: Moment  # when the evidence was appraised
    last_attested: Moment
    evidence: Evidence


class Observed(Seen, frozen=True, kw_only=True):
    """What the broker saw of a run that has closed."""

    closed: Moment
    closed_late: bool = False  # the host kept the statement, perhaps past the lease's end


class LastCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """The committed state of the run's order or job. An earlier run may have written it."""

    number: int
    digest: Sha256
    time: Moment
    lease: str  # of the run that wrote it


class ObservedSoFar(Seen, frozen=True, kw_only=True):
    """What the broker has seen of a run that has not closed."""

    as_of: Moment
    lease_lost: str | None  # the code with which its lease is refused, or None while it is live
    checkpoint: LastCheckpoint | None


class Closing(msgspec.Struct, frozen=True, kw_only=True):
    """The claims of attest.wire.closing."""

    broker: Sha256
    lease: Text
    job: Text | None
    manifest_sha256: Sha256
    ending: Literal["exited", "raised", "terminated", "crashed"]
    exit_status: Annotated[int, Meta(ge=0, le=255)]
    inputs: Digests
    outputs: Digests
    failures: Annotated[tuple[Text, ...], Meta(max_length=MAX_FILES)]

    @property
    def failed(self) -> bool:
        """Whether the run ended in any way but with status 0 and all of its last work done."""
        return self.ending != "exited" or self.exit_status != 0 or bool(self.failures)


class Asserted(Closing, frozen=True, kw_only=True):
    """What the enclave signed. Any code inside it could have: see `read_closing`."""

    statement: str  # the signed original of the fields above
    manifest: str  # the measured config file, whose digest is among them


class Reported(msgspec.Struct, frozen=True, kw_only=True):
    """What the host told the enclave. Nobody has checked it."""

    backend: Text | None = None
    args: Annotated[tuple[Text, ...], Meta(max_length=MAX_FILES)] = ()  # the host's own


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """The predicate of the in-toto statement."""

    format: int = FORMAT
    observed: Observed = msgspec.field(name="observed_by_broker")
    asserted: Asserted = msgspec.field(name="asserted_by_enclave")
    reported: Reported = msgspec.field(name="reported_by_host", default=Reported())


class InterimReceipt(msgspec.Struct, frozen=True, kw_only=True):
    """The predicate for a run that has not closed. The enclave has asserted nothing yet."""

    format: int = FORMAT
    observed: ObservedSoFar = msgspec.field(name="observed_by_broker")
