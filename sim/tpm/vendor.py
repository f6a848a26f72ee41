"""A made-up TPM vendor: a root authority, and factories that certify the EKs of new TPMs."""

import hashlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from attest.base.certificates import Credential, issue, key_usage
from attest.errors import BadInput, other_format
from attest.tpm.public import CONFINED, Attribute, TpmPublic
from attest.tpm.structures import Algorithm, sized
from sim.tpm.software import SoftwareTpm

_FORMAT = 1

_CREATE_PRIMARY, _FLUSH_CONTEXT, _NV_DEFINE_SPACE, _NV_WRITE = 0x131, 0x165, 0x12A, 0x137
_POLICY_SECRET = 0x151
_ENDORSEMENT, _PLATFORM = 0x4000000B, 0x4000000C
_SHA256, _P256 = 0x0B, 3

# The rest follows the TCG EK Credential Profile.
_CERTIFICATE_INDEX, _CHAIN_INDEX = 0x01C0000A, 0x01C00100
_NV_ATTRIBUTES = 0x42072001  # the platform makes and writes it; anyone reads it, with no lockout
_EK_CERTIFICATE_USAGE = x509.ObjectIdentifier("2.23.133.8.1")
_TPM_FACTS = "2.23.133.2.3=id:0,2.23.133.2.2=swtpm,2.23.133.2.1=id:00001014"
_TPM_NAME = x509.Name.from_rfc4514_string(_TPM_FACTS)  # version, model and manufacturer


@dataclass(frozen=True)
class _Authority:
    role: ClassVar[str]  # the key under which it is stored
    credential: Credential

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            stored = json.loads(text)
            if stored["version"] != _FORMAT:
                raise other_format(f"The simulated TPM {cls.role}", stored["version"], _FORMAT)
            return cls(Credential.from_pem(stored[cls.role]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            remedy = "Copy it again, or make a new one."
            raise BadInput(f"The simulated TPM {cls.role} is damaged.", remedy) from None

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT, self.role: self.credential.to_pem()})


class TpmFactory(_Authority):
    """An intermediate authority with its key. Whoever holds it can make TPMs of this vendor."""

    role = "factory"

    @property
    def chain(self) -> list[bytes]:
        """The certificates between an EK's and the vendor's root."""
        return [self.credential.certificate_der]

    def manufacture(self, state_folder: Path) -> None:
        """Make a TPM whose NV memory holds its EK's certificate and the chain. Keep one if there.

        The EK is on P-256, which takes a millisecond to derive where RSA takes up to a second.
        """
        with SoftwareTpm(state_folder, persist=True) as tpm:
            if tpm.is_new:
                _store(tpm, _CERTIFICATE_INDEX, self._certify(_create_ek(tpm)))
                _store(tpm, _CHAIN_INDEX, b"".join(self.chain))

    def _certify(self, ek: TpmPublic) -> bytes:
        extensions = [
            key_usage("key_agreement"),
            (x509.SubjectAlternativeName([x509.DirectoryName(_TPM_NAME)]), True),
            (x509.ExtendedKeyUsage([_EK_CERTIFICATE_USAGE]), False),
        ]
        certificate = issue(x509.Name([]), ek.key, self.credential, extensions=extensions)
        return certificate.public_bytes(Encoding.DER)


class TpmVendor(_Authority):
    """The root authority that a simulated broker trusts for endorsement keys."""

    role = "vendor"

    @classmethod
    def create(cls) -> Self:
        return cls(Credential.create("Simulated TPM Vendor Root", ca=True))

    @property
    def root(self) -> bytes:
        return self.credential.certificate_der

    def make_factory(self) -> TpmFactory:
        last_authority = (x509.BasicConstraints(ca=True, path_length=0), True)
        name, issuer = "Simulated TPM Factory", self.credential
        return TpmFactory(Credential.create(name, issuer, ca=True, extensions=[last_authority]))


def _create_ek(tpm: SoftwareTpm) -> TpmPublic:
    """Derive the EK from template L-2, as anyone who later looks for it will."""
    step = hashlib.sha256(bytes(32) + struct.pack(">II", _POLICY_SECRET, _ENDORSEMENT)).digest()
    attributes = CONFINED | Attribute.ADMIN_WITH_POLICY | Attribute.DECRYPT
    template = (
        struct.pack(">HHI", Algorithm.ECC, _SHA256, attributes)
        + sized(hashlib.sha256(step).digest())  # the policy: know the endorsement password
        + struct.pack(">3H", Algorithm.AES, 128, Algorithm.CFB)
        + struct.pack(">3H", Algorithm.NULL, _P256, Algorithm.NULL)
        + sized(bytes(32)) * 2
    )
    no_secret, no_outside_data, no_pcrs = sized(bytes(4)), sized(b""), bytes(4)
    response = tpm.command(
        _CREATE_PRIMARY, no_secret + sized(template) + no_outside_data + no_pcrs, _ENDORSEMENT
    )
    handle, _, size = struct.unpack_from(">4sIH", response)
    tpm.command(_FLUSH_CONTEXT, handle)
    return TpmPublic.parse(response[10 : 10 + size])


def _store(tpm: SoftwareTpm, index: int, data: bytes) -> None:
    description = struct.pack(">IHIHH", index, _SHA256, _NV_ATTRIBUTES, 0, len(data))
    tpm.command(_NV_DEFINE_SPACE, sized(b"") + sized(description), _PLATFORM)
    tpm.command(_NV_WRITE, sized(data) + bytes(2), _PLATFORM, index)
