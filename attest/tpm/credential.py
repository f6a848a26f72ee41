"""TPM2_MakeCredential in software (TPM 2.0 Library, Part 1, "Credential Protection").

A TPM gives the secret back only if it holds both the EK and a key with the given name. That is
how an attestation key inherits the trust that a vendor's certificate gives to the EK.
"""

import os

from cryptography.hazmat.primitives import hmac
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.kdf import kbkdf
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash

from attest.errors import BadInput
from attest.tpm.public import TpmPublic
from attest.tpm.structures import HASHES, sized

_IDENTITY = b"IDENTITY\0"


def make_credential(ek: TpmPublic, ak_name: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """Return a TPM2B_ID_OBJECT and a TPM2B_ENCRYPTED_SECRET, each with its size prefix."""
    ek.require_endorsement_key()
    algorithm = HASHES[ek.name_hash]
    if not 0 < len(secret) <= algorithm.digest_size:
        raise BadInput(f"A credential for this EK holds 1 to {algorithm.digest_size} bytes.")
    seed, encrypted_seed = _share_seed(ek)
    storage_key = _derive(ek, seed, b"STORAGE", ak_name, (ek.aes_bits or 0) // 8)
    encrypted = _encrypt(storage_key, sized(secret))
    integrity = hmac.HMAC(_derive(ek, seed, b"INTEGRITY", b"", algorithm.digest_size), algorithm)
    integrity.update(encrypted + ak_name)
    return sized(sized(integrity.finalize()) + encrypted), sized(encrypted_seed)


def _share_seed(ek: TpmPublic) -> tuple[bytes, bytes]:
    """A fresh seed, and the message from which the EK alone recovers it."""
    algorithm = HASHES[ek.name_hash]
    if isinstance(ek.key, rsa.RSAPublicKey):
        seed = os.urandom(algorithm.digest_size)
        oaep = padding.OAEP(padding.MGF1(algorithm), algorithm, _IDENTITY)
        return seed, ek.key.encrypt(seed, oaep)
    ephemeral = ec.generate_private_key(ek.key.curve)
    (x, y), (ek_x, _) = _coordinates(ephemeral.public_key()), _coordinates(ek.key)
    kdf = ConcatKDFHash(algorithm, algorithm.digest_size, _IDENTITY + x + ek_x)  # the TPM's KDFe
    return kdf.derive(ephemeral.exchange(ec.ECDH(), ek.key)), sized(x) + sized(y)


def _coordinates(key: ec.EllipticCurvePublicKey) -> tuple[bytes, bytes]:
    point, width = key.public_numbers(), (key.curve.key_size + 7) // 8
    return point.x.to_bytes(width), point.y.to_bytes(width)


def _derive(ek: TpmPublic, seed: bytes, label: bytes, context: bytes, length: int) -> bytes:
    """The TPM's KDFa, which is SP 800-108 in counter mode."""
    return kbkdf.KBKDFHMAC(
        HASHES[ek.name_hash],
        kbkdf.Mode.CounterMode,
        length,
        rlen=4,
        llen=4,
        location=kbkdf.CounterLocation.BeforeFixed,
        label=label,
        context=context,
        fixed=None,
    ).derive(seed)


def _encrypt(key: bytes, plain: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    try:
        from cryptography.hazmat.decrepit.ciphers.modes import CFB
    except ImportError:  # where older releases keep it
        from cryptography.hazmat.primitives.ciphers.modes import CFB

    # The specification fixes the IV at zero: each key is used once.
    encryptor = Cipher(algorithms.AES(key), CFB(bytes(16))).encryptor()
    return encryptor.update(plain) + encryptor.finalize()
