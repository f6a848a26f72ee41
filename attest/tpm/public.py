"""The public area of a TPM key (TPMT_PUBLIC): the key, and what the TPM lets it do."""

from enum import IntFlag
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_der_public_key

from attest.errors import Refused
from attest.tpm.structures import HASHES, Algorithm, Reader, digest, without_size_prefix

TpmKey = rsa.RSAPublicKey | ec.EllipticCurvePublicKey

_CURVES = {3: ec.SECP256R1(), 4: ec.SECP384R1(), 5: ec.SECP521R1()}
_RSA_BITS = (2048, 3072, 4096)
_DEFAULT_EXPONENT = 65537
_DER_SEQUENCE = b"\x30"


class Attribute(IntFlag):
    """The bits of TPMA_OBJECT that matter here."""

    FIXED_TPM = 1 << 1
    FIXED_PARENT = 1 << 4
    SENSITIVE_DATA_ORIGIN = 1 << 5
    USER_WITH_AUTH = 1 << 6
    ADMIN_WITH_POLICY = 1 << 7
    NO_DA = 1 << 10
    RESTRICTED = 1 << 16
    DECRYPT = 1 << 17
    SIGN = 1 << 18


# Made in the TPM, unable to leave it, and unable to work on data of the caller's choosing.
CONFINED = (
    Attribute.FIXED_TPM
    | Attribute.FIXED_PARENT
    | Attribute.SENSITIVE_DATA_ORIGIN
    | Attribute.RESTRICTED
)


class TpmPublic(NamedTuple):
    """All of it is the sender's claim until credential activation has proved `name`."""

    key: TpmKey
    name: bytes  # the TPM's identifier for the key: a hash over all of the public area
    name_hash: str
    attributes: Attribute
    aes_bits: int | None  # of the AES-CFB key with which a parent protects what it is sent

    @classmethod
    def parse(cls, data: bytes) -> "TpmPublic":
        """Read a TPM2B_PUBLIC, or the TPMT_PUBLIC inside one."""
        area = without_size_prefix(data)
        reader = Reader(area, "malformed-tpm-key", "the TPM key")
        kind = reader.number(2)
        if kind not in (Algorithm.RSA, Algorithm.ECC):
            raise reader.malformed("it is neither an RSA nor an ECC public area")
        name_hash = reader.hash_name()
        attributes = Attribute(reader.number(4))
        reader.sized()  # the policy, which is the TPM's to enforce
        aes_bits = _read_cipher(reader)
        _skip_scheme(reader)
        try:
            key = _read_rsa(reader) if kind == Algorithm.RSA else _read_ecc(reader)
        except (ValueError, OverflowError):
            raise reader.malformed("its numbers are not a valid public key") from None
        reader.finish()
        return cls(key, area[2:4] + digest(name_hash, area), name_hash, attributes, aes_bits)

    @property
    def spki(self) -> bytes:
        return spki_of(self.key)

    def require_attestation_key(self) -> None:
        """Only a restricted key refuses to sign an imitation of a quote."""
        self._require("not-attestation-key", "an attestation key", Attribute.SIGN)

    def require_endorsement_key(self) -> None:
        """Only a restricted key refuses to decrypt a credential for a key that its TPM lacks."""
        self._require("not-endorsement-key", "an endorsement key", Attribute.DECRYPT)
        if self.aes_bits is None:
            raise Refused("not-endorsement-key", "The endorsement key does not use AES-CFB.")

    def _require(self, code: str, role: str, purpose: Attribute) -> None:
        other_purpose = (Attribute.SIGN | Attribute.DECRYPT) ^ purpose
        faults = [f"it lacks {flag.name}" for flag in (CONFINED | purpose) & ~self.attributes]
        faults += [f"it has {flag.name}" for flag in other_purpose & self.attributes]
        if self.name_hash == "sha1":
            faults.append("its name is a SHA-1 hash")
        if faults:
            raise Refused(
                code,
                f"The TPM key cannot serve as {role}: {', '.join(faults)}.",
                "`enclave enrol` makes keys of the right kind.",
            )


def spki_of(key: TpmKey) -> bytes:
    """The key as a DER SubjectPublicKeyInfo."""
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def is_signed(key: object, scheme: int, hash_name: str, signature: bytes, message: bytes) -> bool:
    """Whether `key` signed `message`, by ECDSA (in DER), RSASSA or RSA-PSS."""
    if (algorithm := HASHES.get(hash_name)) is None:
        return False
    try:
        if scheme == Algorithm.ECDSA and isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, message, ec.ECDSA(algorithm))
        elif scheme == Algorithm.RSASSA and isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, message, padding.PKCS1v15(), algorithm)
        elif scheme == Algorithm.RSAPSS and isinstance(key, rsa.RSAPublicKey):
            # The salt's length differs between revisions of the specification.
            pss = padding.PSS(padding.MGF1(algorithm), padding.PSS.AUTO)
            key.verify(signature, message, pss, algorithm)
        else:
            return False
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True


def load_attestation_key(data: bytes) -> TpmKey:
    """Read a DER SubjectPublicKeyInfo, or a public area, whose attributes must then be an AK's."""
    if not data.startswith(_DER_SEQUENCE):
        public = TpmPublic.parse(data)
        public.require_attestation_key()
        return public.key
    reader = Reader(data, "malformed-tpm-key", "the attestation key")
    try:
        key = load_der_public_key(data)
    except (ValueError, UnsupportedAlgorithm):
        raise reader.malformed("it is not a public key") from None
    if isinstance(key, rsa.RSAPublicKey) and key.key_size in _RSA_BITS:
        return key
    curves = [curve.name for curve in _CURVES.values()]
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in curves:
        return key
    raise reader.malformed("it is not RSA-2048, -3072 or -4096, nor on P-256, P-384 or P-521")


def _read_cipher(reader: Reader) -> int | None:
    cipher = reader.number(2)
    if cipher == Algorithm.NULL:
        return None
    bits, mode = reader.number(2), reader.number(2)
    usable = (cipher, mode) == (Algorithm.AES, Algorithm.CFB) and bits in (128, 192, 256)
    return bits if usable else None


def _skip_scheme(reader: Reader) -> None:
    """A scheme names a hash, save for two that name nothing and one that adds a counter."""
    detail_bytes: dict[int, int] = {Algorithm.NULL: 0, Algorithm.RSAES: 0, Algorithm.ECDAA: 4}
    reader.take(detail_bytes.get(reader.number(2), 2))


def _read_rsa(reader: Reader) -> rsa.RSAPublicKey:
    bits = reader.number(2)
    exponent = reader.number(4) or _DEFAULT_EXPONENT
    modulus = int.from_bytes(reader.sized())
    if bits not in _RSA_BITS or modulus.bit_length() != bits or modulus % 2 == 0:
        raise reader.malformed("it is not an RSA key of 2048, 3072 or 4096 bits")
    return rsa.RSAPublicNumbers(exponent, modulus).public_key()


def _read_ecc(reader: Reader) -> ec.EllipticCurvePublicKey:
    curve = _CURVES.get(reader.number(2))
    if curve is None:
        raise reader.malformed("its curve is not P-256, P-384 or P-521")
    _skip_scheme(reader)  # key derivation
    width = (curve.key_size + 7) // 8
    x, y = (int.from_bytes(reader.sized()).to_bytes(width) for _ in "xy")
    return ec.EllipticCurvePublicKey.from_encoded_point(curve, b"\x04" + x + y)
