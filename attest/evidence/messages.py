"""The requests that anyone may send to a broker, and their limits."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from attest.errors import Refused
from attest.tpm import MAX_INTERMEDIATES
from attest.tpm.batch import HASH_BYTES, MAX_PATH_LENGTH
from attest.tpm.structures import PCR_COUNT, Pcrs
from attest.wire import kbs

ENROL_PATH = "/enclave/v1/enrol"
ACTIVATE_PATH = "/enclave/v1/activate"
ADMIN_PATH = "/enclave/v1/admin"

MAX_SECRETS = 256
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,252}"  # of an agent, a secret or a host

T = TypeVar("T")
Name = Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
Word = Annotated[str, Meta(pattern=r"\A[!-~]{1,256}\Z")]
Blob = Annotated[bytes, Meta(max_length=16 * 1024)]  # base64 on the wire, like all bytes
TreeHash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
PcrValue = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]


class Hello(msgspec.Struct):
    """KBS's first request, which asks for a challenge."""

    version: Word
    tee: Word


class _RuntimeData(msgspec.Struct, rename="kebab"):
    nonce: Word
    tee_pubkey: Annotated[dict[Word, Word], Meta(max_length=8)]


class _PrimaryEvidence(msgspec.Struct):
    quote: bytes


class _TeeEvidence(msgspec.Struct):
    primary_evidence: _PrimaryEvidence
    additional_evidence: str


class Attestation(msgspec.Struct, rename="kebab"):
    """KBS's answer to a challenge."""

    runtime_data: _RuntimeData
    tee_evidence: _TeeEvidence
    init_data: None = None  # we check none, so we accept none


class TpmQuote(msgspec.Struct):
    """A TPMS_ATTEST, its TPMT_SIGNATURE, and the SHA-256 PCRs in order from PCR 0."""

    signature: Blob
    message: Blob
    pcrs: Annotated[list[PcrValue], Meta(max_length=PCR_COUNT)]

    @property
    def bank(self) -> Pcrs:
        return {"sha256": dict(enumerate(map(bytes.fromhex, self.pcrs)))}


class TpmEvidence(msgspec.Struct):
    """A TPM's quote, with the key that is said to have signed it."""

    ak_public: Blob
    tpm_quote: TpmQuote
    event_log: bytes | None = None
    # From this attestation to what the TPM signed, if several shared the quote.
    batch_path: Annotated[tuple[TreeHash, ...], Meta(max_length=MAX_PATH_LENGTH)] = ()


class LeaseRequest(msgspec.Struct, forbid_unknown_fields=True):
    """What the guest asks for. The TEE's evidence covers it."""

    version: Literal[1]
    broker: Word
    agent: Name
    secrets: Annotated[tuple[Name, ...], Meta(max_length=MAX_SECRETS)]
    job: Word | None = None
    lease: Word | None = None
    proof: Annotated[str, Meta(max_length=1024)] | None = None  # of the lease's key, to renew
    # Leases of the standing order `job` whose runs are dead, by the host's word.
    replaces: Annotated[tuple[Word, ...], Meta(max_length=16)] = ()


class AdditionalEvidence(msgspec.Struct):
    """All that an attestation holds beside the TEE's own evidence."""

    request: LeaseRequest = field(name=kbs.EXTENSION)
    tpm: TpmEvidence | None = None


class TokenRequest(msgspec.Struct):
    """A lease holder's request for a result token."""

    audience: Word


class DenialsRequest(msgspec.Struct):
    """A host's request for the calls that the relay refused under a signed lease."""

    lease: str


class RelayRequest(msgspec.Struct):
    """A lease holder's request for the placeholder of a relayed secret."""

    secret: Name


class ReceiptRequest(msgspec.Struct):
    """A host's request for the receipt of a run that has closed."""

    countersignature: str


class Application(msgspec.Struct, kw_only=True):
    """A host's request to enrol. Both steps carry it."""

    token: Word
    name: Name
    ek_public: Blob
    ek_certificate: Blob | None
    ek_chain: Annotated[list[Blob], Meta(max_length=MAX_INTERMEDIATES)]
    ak_public: Blob
    ppid: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")] | None


class CredentialChallenge(msgspec.Struct):
    """A secret that only the TPM with both of the application's keys can unwrap."""

    session: str
    credential_blob: bytes
    encrypted_secret: bytes


class Activation(msgspec.Struct):
    """The second step of enrolment: the secret that the TPM unwrapped."""

    application: Application
    session: Word
    secret: Blob


class Enrolled(msgspec.Struct, frozen=True):
    """The outcome of an enrolment."""

    host: str
    pending: bool  # until the owner approves it


def decode(body: bytes | str, shape: type[T], what: str = "The request") -> T:
    """Parse JSON as `shape`, or raise Refused."""
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Refused(
            "malformed-request",
            f"{what} cannot be read: {error!s:.200}.",
            "Use the same release of enclave-runner as the broker.",
        ) from None
