"""What the runner in a confidential VM puts into evidence, for both it and the verifiers. No I/O.

The runner imports this as its VM boots, so it imports no cryptography but hashlib.
"""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

BUNDLE_PCR = 15  # no firmware extends it, and no locality can reset it

_BUNDLE_EVENT = b"enclave-runner bundle\0"
_Digest = Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")]


class RunnerClaims(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the runner adds to each request for evidence, outside the jail that made the request."""

    service_key: _Digest = ""  # of the TLS key that the runner holds, if it holds one
    room: _Digest = ""  # the measurement of the clean room that asked, if the guest did not

    def bind(self, report_data: bytes) -> bytes:
        """What the hardware signs. Code in the jail chooses `report_data`, but never this.

        It is hashed even if there is nothing to add, or the jail could ask for another's hash.
        """
        claims = f"enclave-runner vm\0{self.service_key}\0{self.room}\0".encode()
        return hashlib.sha384(claims + report_data).digest().ljust(64, b"\0")

    @property
    def own(self) -> dict[str, str]:
        """What a lease keeps of these."""
        return {"service_key": self.service_key} if self.service_key else {}


def bundle_event(bundle: bytes, hash_name: str) -> bytes:
    """What the runner extends a register with: RTMR3 by sha384, or BUNDLE_PCR by sha256."""
    return hashlib.new(hash_name, _BUNDLE_EVENT + bundle).digest()


def extended(hash_name: str, *events: bytes) -> bytes:
    """The value of a register that began as zeros, after these events."""
    value = bytes(hashlib.new(hash_name).digest_size)
    for event in events:
        value = hashlib.new(hash_name, value + event).digest()
    return value


def holds_only(bundle: bytes, value: bytes | None, hash_name: str) -> bool:
    """Whether a register with this value was extended with that bundle and with nothing else."""
    return value == extended(hash_name, bundle_event(bundle, hash_name))
