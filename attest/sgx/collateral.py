"""Collateral: what Intel publishes about a family of platforms, as yet unchecked."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from attest.base.inputs import decode_binary
from attest.base.text import as_text
from attest.errors import BadInput, other_format

MAX_COLLATERAL_BYTES = 1024 * 1024  # real collateral has about 20,000
MAX_ARCHIVE_BYTES = 8 * 1024 * 1024

_ARCHIVE_FORMAT = 1
_BINARY_FIELDS = ("root_ca_crl", "pck_crl", "tcb_info_signature", "qe_identity_signature")


class Family(NamedTuple):
    """The platforms that share collateral."""

    tee: str  # "sgx" or "tdx"
    fmspc: str  # lower-case hex: the CPU's family, model and stepping, and the platform's type
    ca: str  # "processor" or "platform": which CA issued their PCK certificates

    def __str__(self) -> str:
        return f"{self.tee.upper()} FMSPC {self.fmspc} ({self.ca} CA)"


class Collateral(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """Chains are PEM, CRLs are DER, and the two documents are JSON exactly as it was signed."""

    pck_crl_issuer_chain: str
    root_ca_crl: bytes
    pck_crl: bytes
    tcb_info_issuer_chain: str
    tcb_info: str
    tcb_info_signature: bytes
    qe_identity_issuer_chain: str
    qe_identity: str
    qe_identity_signature: bytes

    @classmethod
    def from_json(cls, data: bytes | str) -> "Collateral":
        """Read dcap-qvl's format, or raise BadInput.

        Other members are dropped. One matters: dcap-qvl would let `pck_certificate_chain` stand
        in for the chain in the quote.
        """
        if len(data) > MAX_COLLATERAL_BYTES:
            raise BadInput(f"The collateral is larger than {MAX_COLLATERAL_BYTES:,} bytes.")
        try:
            text = data if isinstance(data, str) else as_text(data, "The collateral")
            document = msgspec.json.decode(text, type=dict[str, object])
            for name in document.keys() & _BINARY_FIELDS:
                document[name] = _binary(document[name], name)
            return msgspec.convert(document, cls)
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"Cannot read the collateral: {error}.",
                f"It is a JSON object with these members: {', '.join(cls.__struct_fields__)}.",
            ) from None

    def to_json(self) -> bytes:
        document = msgspec.structs.asdict(self)
        return msgspec.json.encode(document | {n: document[n].hex() for n in _BINARY_FIELDS})


def _binary(value: object, name: str) -> bytes:
    if isinstance(value, str):
        return decode_binary(value.encode(), f"the collateral's {name}")
    if isinstance(value, list) and all(isinstance(byte, int) for byte in value):
        return bytes(value)  # as Rust's serde writes bytes
    raise ValueError(f"{name} is not hex")


def write_archive(collaterals: Iterable[Collateral]) -> bytes:
    """Several families' collateral as one JSON file, to store or to carry to an offline broker."""
    entries = [msgspec.Raw(collateral.to_json()) for collateral in collaterals]
    return msgspec.json.encode({"format": _ARCHIVE_FORMAT, "collateral": entries}) + b"\n"


def read_archive(data: bytes) -> list[Collateral]:
    """Read what `write_archive` wrote, or a lone collateral.json. No signature is checked."""
    if len(data) > MAX_ARCHIVE_BYTES:
        raise BadInput(f"The collateral is larger than {MAX_ARCHIVE_BYTES:,} bytes.")
    text = as_text(data, "The collateral")
    try:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "format" not in members:
            return [Collateral.from_json(text)]
        version = msgspec.json.decode(members["format"], type=int)
        if version != _ARCHIVE_FORMAT:
            raise other_format("The collateral", version, _ARCHIVE_FORMAT)
        entries = msgspec.json.decode(members.get("collateral", b"null"), type=list[msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"Cannot read the collateral: {error}.",
            "Give a broker's export, or a collateral.json in dcap-qvl's format.",
        ) from None
    return [Collateral.from_json(bytes(entry)) for entry in entries]
