"""Collateral: what Intel publishes about a family of platforms, as yet unchecked."""

from typing import NamedTuple

import msgspec

from attest.base.inputs import decode_binary
from attest.base.text import as_text
from attest.errors import BadInput

MAX_COLLATERAL_BYTES = 1024 * 1024  # real collateral has about 20,000

_BINARY_FIELDS = ("root_ca_crl", "pck_crl", "tcb_info_signature", "qe_identity_signature")


class Family(NamedTuple):
    """The platforms that share collateral."""

    tee: str  # "sgx" or "tdx"
    fmspc: str  # lower-case hex: the CPU's family, model and stepping, and the platform's type
    ca: str  # "processor" or "platform": which CA issued their PCK certificates

    def __str__(self) -> str:
        return f"{self.tee.upper()} FMSPC {self.fmspc} ({self.ca} CA)"

    @property
    def labels(self) -> dict[str, str]:
        return self._asdict()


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
