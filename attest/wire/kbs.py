"""The KBS 0.4.0 exchange: its routes, and what each quote must commit to."""

import hashlib
from collections.abc import Mapping
from typing import Literal, TypedDict

from attest.wire.encoding import canonical_json

VERSION = "0.4.0"
AUTH_PATH = "/kbs/v0/auth"
ATTEST_PATH = "/kbs/v0/attest"
RESOURCE_PATH = "/kbs/v0/resource"
LEASES_PATH = "/enclave/v1/leases"
TOKEN_PATH = "/enclave/v1/token"  # noqa: S105
RELAY_PATH = "/enclave/v1/relay"
DENIALS_PATH = "/enclave/v1/denials"
ROOM_PATH = "/enclave/v1/room"
FINISH_PATH = "/enclave/v1/finish"
CLOSE_PATH = "/enclave/v1/close"
RECEIPT_PATH = "/enclave/v1/receipt"
SESSION_COOKIE = "kbs-session-id"

# Our own member of `additional_evidence`, and of the reply to /attest.
EXTENSION = "enclave-runner"
EXTENSION_VERSION = 1

# Every broker's certificate carries this name, so that no address is part of a measurement.
BROKER_NAME = "broker.enclave-runner.internal"

# The refusal of a run that lacks nothing but a free lease of its standing order.
ORDER_FULL = "order-full"
ANY_LEASE = "any"  # in `replaces`: whichever lease seems to be a lost run's

MAX_SECRET_BYTES = 64 * 1024
MAX_MESSAGE_BYTES = 2 * 1024 * 1024


class JobOrder(TypedDict):
    """What a guest reads of the owner's order. The broker encrypts it to the guest's key."""

    id: str
    args: list[str]
    inputs: dict[str, dict[Literal["digest", "key"], str]]  # by each sealed folder's path
    outputs: dict[str, list[str]]  # the recipients of each


class LeaseClaims(TypedDict):
    """What a guest reads of its signed lease. Times are seconds on the broker's lease clock."""

    id: str
    iat: float
    exp: float
    renew: float


def secret_path(agent: str, name: str) -> str:
    """The KBS route of an agent's secret."""
    return f"{RESOURCE_PATH}/{agent}/secret/{name}"


def tpm_qualifying_data(nonce: str, tee_pubkey: Mapping[str, str]) -> bytes:
    """What the TPM quote signs: this challenge and this guest's key."""
    return _digest({"nonce": nonce, "tee-pubkey": dict(tee_pubkey)})[:32]


def tee_report_data(nonce: str, tee_pubkey: Mapping[str, str], additional_evidence: str) -> bytes:
    """What the TEE's quote signs: those, and with them the TPM quote and the broker's identity."""
    bound = {
        "additional-evidence": additional_evidence,
        "nonce": nonce,
        "tee-pubkey": dict(tee_pubkey),
    }
    return _digest(bound).ljust(64, b"\0")


def possession_claims(broker: str, lease: str, nonce: str) -> dict[str, str]:
    """What a renewal signs with the lease's first key. A quote can name a key that it lacks.

    An enclave that began a job, and never heard so, names the job in the lease's place.
    """
    return {"broker": broker, "lease": lease, "nonce": nonce}


def _digest(value: object) -> bytes:
    return hashlib.sha384(canonical_json(value)).digest()
