"""What a confidential VM presents, and what its verifiers share. No I/O.

    hardware report -> firmware -> image (kernel, initrd, command line, root) -> runner -> bundle

The hardware vouches for the firmware and the image, which a grant pins. The image's runner fixes
the bundle's measurement where root cannot change it, before any of the bundle runs: in SNP's
HOST_DATA, TDX's RTMR3, or a PCR of a vTPM. So a bundle's name is only as good as the image.

Each message is JSON, and travels where an SGX enclave's quote does.
"""

from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from attest.base.documents import Key
from attest.errors import Refused
from attest.evidence.messages import Blob, TpmQuote
from attest.evidence.runner import RunnerClaims, holds_only
from attest.evidence.shapes import Several, hex_digits
from attest.evidence.verifier import Finding, OwnClaims

MAX_EVIDENCE_BYTES = 512 * 1024
MAX_CCEL_BYTES = 256 * 1024  # the whole of the largest real log area; its events take a tenth

_MAX_VALUES_SHOWN = 4

Measurement = Annotated[bytes, Meta(min_length=32, max_length=32)]
_TdQuote = Annotated[bytes, Meta(max_length=32 * 1024)]


class _Message(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    runner: RunnerClaims = RunnerClaims()  # only a claim, until the report data bears it out

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a message, or raise Refused."""
        try:
            if len(data) > MAX_EVIDENCE_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_EVIDENCE_BYTES:,} bytes")
            return msgspec.json.decode(data, type=cls)
        except (ValueError, RecursionError) as error:
            raise Refused(
                "malformed-evidence",
                f"The VM's evidence cannot be read: {error!s:.200}.",
                "Use the same release of enclave-runner as the broker.",
            ) from None

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self)


class SnpEvidence(_Message, frozen=True, kw_only=True):
    """For the TEE `snp`. The report's HOST_DATA is the bundle's measurement."""

    report: Blob
    vek: Blob  # the VCEK's or VLEK's certificate, as DER


class TdxEvidence(_Message, frozen=True, kw_only=True):
    """For the TEE `tdx`."""

    quote: _TdQuote
    ccel: Annotated[bytes, Meta(max_length=MAX_CCEL_BYTES)]
    bundle: Measurement  # only a claim, until RTMR3 bears it out


class AzureEvidence(_Message, frozen=True, kw_only=True):
    """What both processors' evidence has. The quote's nonce is the report data, less its zeros."""

    hcl_report: Blob
    tpm_quote: TpmQuote
    bundle: Measurement  # only a claim, until BUNDLE_PCR bears it out


class AzureSnpEvidence(AzureEvidence, frozen=True, kw_only=True):
    """For the TEE `azure-snp`."""

    vek: Blob


class AzureTdxEvidence(AzureEvidence, frozen=True, kw_only=True):
    """For the TEE `azure-tdx`."""

    td_quote: _TdQuote


def require_bundle(bundle: bytes, register: str, value: bytes | None, hash_name: str) -> str:
    """The bundle's measurement, if it is the first and only event of the register.

    Root in the VM can extend the register again, but only to a value that names no bundle.
    """
    if not holds_only(bundle, value, hash_name):
        raise Refused(
            "bundle-not-measured",
            f"The evidence names the bundle {bundle.hex()}, but {register} does not show that "
            "bundle alone.",
            "A VM serves one bundle. Boot a new one.",
        )
    return bundle.hex()


def digests_key(description: str, digits: int = 96) -> Key:
    """A policy key that lists the allowed values of the claim with the same name."""
    return Key(Several(hex_digits(digits)), description)


def judge_digest(
    key: str, allowed: Sequence[str], claims: OwnClaims, code: str, remedy: str = ""
) -> Finding:
    """Apply a `digests_key`."""
    seen, more = claims.get(key), len(allowed) - _MAX_VALUES_SHOWN
    listed = ", ".join(allowed[:_MAX_VALUES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    return Finding(
        key,
        seen is not None and seen in allowed,
        f"The VM's {key} is {seen or 'not shown'}; the grant allows {listed or 'none'}.",
        code,
        remedy or f"Find out what booted. If it was meant, add the value to the grant's {key}.",
    )
