"""SIGSTRUCT, the signed statement that SGX wants before it starts an enclave.

The layout is that of Intel's SDM, volume 3D, "Enclave Signature Structure". Signing happens here
and not in graminelibos, so that no other process sees the private key, and an HSM can keep it.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from attest.base.files import locked_folder, read_limited, write_whole
from attest.errors import BadInput
from enclave.backends.seam import Enclave, Signing

MAX_KEY_BYTES = 64 * 1024
_EXPONENT, _KEY_BITS = 3, 3072
_NUMBER_BYTES = _KEY_BITS // 8
_HEADER, _BODY = slice(0, 128), slice(900, 1028)
_MODULUS, _EXPONENT_FIELD, _SIGNATURE = slice(128, 512), slice(512, 516), slice(516, 900)
_MRENCLAVE, _PRODUCT, _SVN = slice(960, 992), slice(1024, 1026), slice(1026, 1028)
_Q1, _Q2 = slice(1040, 1424), slice(1424, 1808)
_KEY_REMEDY = "SGX takes RSA-3072 with exponent 3. `gramine-sgx-gen-private-key FILE` makes one."

# From the bytes to sign, to the key's modulus and a PKCS #1 v1.5 signature with SHA-256.
Signer = Callable[[bytes], tuple[int, bytes]]


def signing_request(sigstruct: bytes) -> bytes:
    """Return the 256 bytes of a SIGSTRUCT that its signature covers."""
    return sigstruct[_HEADER] + sigstruct[_BODY]


def sign(unsigned: bytes, signer: Signer) -> bytes:
    """Return the SIGSTRUCT with a signature, once that has been verified."""
    if signed := _with_signature(unsigned, *signer(signing_request(unsigned))):
        return signed
    raise BadInput(
        "The signature is not that key's, over this enclave.",
        "Sign the file that --signing-request wrote, with `openssl dgst -sha256 -sign` or its "
        "like, and change no input between the two builds.",
    )


def identify(sigstruct: bytes, unsigned: bytes) -> Enclave:
    """Raises ValueError unless `sigstruct` is exactly `unsigned` with a good signature."""
    modulus, signature = _number(sigstruct[_MODULUS]), sigstruct[_SIGNATURE][::-1]
    if _with_signature(unsigned, modulus, signature) != sigstruct:
        raise ValueError("its SIGSTRUCT is not a signature of this enclave")
    return Enclave(
        mrenclave=sigstruct[_MRENCLAVE].hex(),
        mrsigner=hashlib.sha256(sigstruct[_MODULUS]).hexdigest(),
        product=_number(sigstruct[_PRODUCT]),
        svn=_number(sigstruct[_SVN]),
    )


def choose_signer(signing: Signing) -> Signer:
    """Return the signer that a build's options ask for."""
    if signing.signature or signing.public_key:
        if signing.key or not (signing.signature and signing.public_key):
            raise BadInput(
                "An enclave has one signature.",
                "Give either --signing-key, or --signature with --public-key.",
            )
        return external_signer(signing.signature, signing.public_key)
    if signing.key:
        return key_signer(signing.key)
    if signing.default_key:
        with locked_folder(signing.default_key.parent):  # several first builds may start at once
            if not signing.default_key.exists():
                write_new_key(signing.default_key)
        return key_signer(signing.default_key)
    # Nobody can sign with this key again, so there is none to guard and MRSIGNER means nothing.
    return lambda data: _signature(_new_key(), data)


def key_signer(path: Path) -> Signer:
    """Return a signer with the private key in a PEM file."""
    text = read_limited(path, MAX_KEY_BYTES, "the signing key")
    try:
        key = serialization.load_pem_private_key(text, password=None)
    except TypeError:
        remedy = "Sign with it yourself: see --signing-request."
        raise BadInput(f"{path} is encrypted.", remedy) from None
    except (ValueError, UnsupportedAlgorithm):
        raise BadInput(f"{path} holds no private key in PEM.", _KEY_REMEDY) from None
    if not isinstance(key, rsa.RSAPrivateKey) or not _suits_sgx(key.public_key()):
        raise BadInput(f"The key in {path} cannot sign an enclave.", _KEY_REMEDY)
    return lambda data: _signature(key, data)


def external_signer(signature: Path, public_key: Path) -> Signer:
    """Return a signer that hands back a signature made elsewhere, such as in an HSM."""
    text = read_limited(public_key, MAX_KEY_BYTES, "the public key")
    load = serialization.load_pem_public_key if b"-----" in text else None
    try:
        key = (load or serialization.load_der_public_key)(text)
    except (ValueError, UnsupportedAlgorithm):
        raise BadInput(f"{public_key} holds no public key in PEM or DER.", _KEY_REMEDY) from None
    if not isinstance(key, rsa.RSAPublicKey) or not _suits_sgx(key):
        raise BadInput(f"The key in {public_key} cannot sign an enclave.", _KEY_REMEDY)
    given = read_limited(signature, MAX_KEY_BYTES, "the signature")
    if len(given) != _NUMBER_BYTES:
        raise BadInput(
            f"{signature} has {len(given)} bytes, and a signature has {_NUMBER_BYTES}.",
            "Give the raw signature, not hex or base64.",
        )
    return lambda _: (key.public_numbers().n, given)


def room_signer(data: bytes) -> tuple[int, bytes]:
    """Sign with a key that anyone can work out, so that a room's MRSIGNER entitles it to nothing.

    SGX starts no unsigned enclave. The owner's key would let a snippet pass a grant by `mrsigner`,
    and derive the owner's sealing keys. A random key would change the agent's MRENCLAVE each build.
    """
    p, q = 3 * 2**1534 + 3797, 7 * 2**1533 + 3069  # the first suitable primes after round numbers
    d = pow(_EXPONENT, -1, (p - 1) * (q - 1))
    crt = rsa.rsa_crt_dmp1(d, p), rsa.rsa_crt_dmq1(d, q), rsa.rsa_crt_iqmp(p, q)
    key = rsa.RSAPrivateNumbers(p, q, d, *crt, rsa.RSAPublicNumbers(_EXPONENT, p * q))
    return _signature(key.private_key(), data)


def write_new_key(path: Path) -> None:
    """Write a private key that can sign enclaves, for its owner alone to read."""
    form = serialization.PrivateFormat.TraditionalOpenSSL
    pem = _new_key().private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
    write_whole(path, pem, 0o600)


def _new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(_EXPONENT, _KEY_BITS)


def _suits_sgx(key: rsa.RSAPublicKey) -> bool:
    return (key.key_size, key.public_numbers().e) == (_KEY_BITS, _EXPONENT)


def _signature(key: rsa.RSAPrivateKey, data: bytes) -> tuple[int, bytes]:
    return key.public_key().public_numbers().n, key.sign(data, padding.PKCS1v15(), hashes.SHA256())


def _with_signature(unsigned: bytes, modulus: int, signature: bytes) -> bytes | None:
    """The signed SIGSTRUCT, or None if the signature is bad."""
    try:
        key = rsa.RSAPublicNumbers(_EXPONENT, modulus).public_key()
        key.verify(signature, signing_request(unsigned), padding.PKCS1v15(), hashes.SHA256())
    except (InvalidSignature, ValueError):
        return None
    value = int.from_bytes(signature)
    # Q1 and Q2 let the processor check the signature without dividing.
    q1, remainder = divmod(value * value, modulus)
    numbers = (
        (_MODULUS, modulus),
        (_EXPONENT_FIELD, _EXPONENT),
        (_SIGNATURE, value),
        (_Q1, q1),
        (_Q2, remainder * value // modulus),
    )
    signed = bytearray(unsigned)
    for field, number in numbers:
        signed[field] = number.to_bytes(field.stop - field.start, "little")
    return bytes(signed)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
