"""Signs a room with a key that anyone can work out, so that its MRSIGNER entitles it to nothing.

SGX starts no unsigned enclave. The owner's key would let a snippet pass a grant by `mrsigner`, and
derive the owner's sealing keys. A random key would change the agent's MRENCLAVE at every build.
"""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

__all__ = ["public_signer"]

_EXPONENT = 3
# The first primes after these round numbers that suit the exponent.
_P = 3 * 2**1534 + 3797
_Q = 7 * 2**1533 + 3069


def public_signer(data: bytes) -> tuple[int, bytes]:
    d = pow(_EXPONENT, -1, (_P - 1) * (_Q - 1))
    helpers = rsa.rsa_crt_dmp1(d, _P), rsa.rsa_crt_dmq1(d, _Q), rsa.rsa_crt_iqmp(_P, _Q)
    key = rsa.RSAPrivateNumbers(_P, _Q, d, *helpers, rsa.RSAPublicNumbers(_EXPONENT, _P * _Q))
    return _P * _Q, key.private_key().sign(data, padding.PKCS1v15(), hashes.SHA256())
