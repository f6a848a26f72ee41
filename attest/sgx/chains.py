"""Intel's certificate hierarchy, in which each certificate has one place and one job.

Root CA -+- TCB Signing                       signs TCB info and QE identities
         +- PCK Processor CA -+- PCK leaves   sign the reports of their quoting enclaves
         +- PCK Platform CA --+
"""

import binascii
import re
from collections.abc import Collection, Sequence
from functools import lru_cache

import dcap_qvl
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.x509.oid import NameOID

from attest.errors import Refused
from attest.evidence.validity import Period, reading

# The Intel SGX Root CA, to which every real SGX and TDX quote chains. Its key is the
# INTEL_ROOT_PUB_KEY that Intel compiles into its own Quote Verification Enclave.
# SHA-256: 44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3
INTEL_ROOT = binascii.a2b_base64(
    "MIICjzCCAjSgAwIBAgIUImUM1lqdNInzg7SVUr9QGzknBqwwCgYIKoZIzj0EAwIw"
    "aDEaMBgGA1UEAwwRSW50ZWwgU0dYIFJvb3QgQ0ExGjAYBgNVBAoMEUludGVsIENv"
    "cnBvcmF0aW9uMRQwEgYDVQQHDAtTYW50YSBDbGFyYTELMAkGA1UECAwCQ0ExCzAJ"
    "BgNVBAYTAlVTMB4XDTE4MDUyMTEwNDUxMFoXDTQ5MTIzMTIzNTk1OVowaDEaMBgG"
    "A1UEAwwRSW50ZWwgU0dYIFJvb3QgQ0ExGjAYBgNVBAoMEUludGVsIENvcnBvcmF0"
    "aW9uMRQwEgYDVQQHDAtTYW50YSBDbGFyYTELMAkGA1UECAwCQ0ExCzAJBgNVBAYT"
    "AlVTMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEC6nEwMDIYZOj/iPWsCzaEKi7"
    "1OiOSLRFhWGjbnBVJfVnkY4u3IjkDYYL0MxO4mqsyYjlBalTVYxFP2sJBK5zlKOB"
    "uzCBuDAfBgNVHSMEGDAWgBQiZQzWWp00ifODtJVSv1AbOScGrDBSBgNVHR8ESzBJ"
    "MEegRaBDhkFodHRwczovL2NlcnRpZmljYXRlcy50cnVzdGVkc2VydmljZXMuaW50"
    "ZWwuY29tL0ludGVsU0dYUm9vdENBLmRlcjAdBgNVHQ4EFgQUImUM1lqdNInzg7SV"
    "Ur9QGzknBqwwDgYDVR0PAQH/BAQDAgEGMBIGA1UdEwEB/wQIMAYBAf8CAQEwCgYI"
    "KoZIzj0EAwIDSQAwRgIhAOW/5QkR+S9CiSDcNoowLuPRLsWGf/Yi7GSX94BgwTwg"
    "AiEA4J0lrHoMs+Xo5o/sX6O9QWxHRAvZUGOdRQ7cvqRXaqI="
)

TCB_SIGNER = "Intel SGX TCB Signing"
PCK_LEAF = "Intel SGX PCK Certificate"
PCK_CAS = {"Intel SGX PCK Processor CA": "processor", "Intel SGX PCK Platform CA": "platform"}

_PCK = "the quote's PCK certificate"
_ECDSA = ec.ECDSA(hashes.SHA256())
_ONLY_CERTIFICATES = re.compile(
    rb"(?:\s*-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----)+[\s\0]*"
)


def load_chain(pem: bytes) -> list[x509.Certificate]:
    """Parse PEM certificates, or raise ValueError if anything else is among them."""
    # PEM readers differ in what they skip. With nothing to skip, dcap-qvl sees what we see.
    if not _ONLY_CERTIFICATES.fullmatch(pem):
        raise ValueError("it is not a plain list of PEM certificates")
    return x509.load_pem_x509_certificates(pem)


def common_name(certificate: x509.Certificate) -> str:
    """The subject's common name, by which Intel says a certificate's role."""
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return ", ".join(str(name.value) for name in names)


def period_of(certificate: x509.Certificate) -> Period:
    """When a certificate is valid."""
    what = f"certificate of {common_name(certificate)}"
    return Period(what, certificate.not_valid_before_utc, certificate.not_valid_after_utc)


def require_chain(
    chain: Sequence[x509.Certificate],
    roles: Sequence[Collection[str]],
    root: bytes,
    what: str,
    code: str,
) -> None:
    """Require one certificate for each role, leaf first, each issued by the next, up to `root`."""
    anchor = x509.load_der_x509_certificate(root)
    # By key, so that a root which is issued again stays the same root.
    if chain[-1].public_key() != anchor.public_key():
        trusted = "Intel's root" if root == INTEL_ROOT else "the trusted root, which is not Intel's"
        raise Refused(
            "untrusted-root",
            f"The certificates of {what} end at {chain[-1].subject.rfc4514_string()!r}, "
            f"whose key is not that of {trusted}.",
            "Simulated evidence passes only where its own root is trusted, and real evidence "
            "only under Intel's.",
        )
    names = [common_name(certificate) for certificate in chain[:-1]]
    if len(names) != len(roles) or any(n not in r for n, r in zip(names, roles, strict=True)):
        expected = " under ".join(" or ".join(role) for role in roles)
        found = " under ".join(names) or "the root"
        raise Refused(code, f"The signer of {what} is {found}; it must be {expected}.")
    for certificate, issuer in zip(chain[:-1], [*chain[1:-1], anchor], strict=True):
        try:
            certificate.verify_directly_issued_by(issuer)
        except InvalidSignature:
            raise Refused(
                code, f"In {what}, the certificate of {common_name(certificate)} is forged."
            ) from None


def public_key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    """The certificate's key, or ValueError if it is not an elliptic-curve key."""
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("a certificate's key is not an elliptic-curve key")
    return key


def signed_by(key: ec.EllipticCurvePublicKey, signature: bytes, message: bytes) -> bool:
    """Check a signature in Intel's form: r, then s, in 32 bytes each."""
    r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:])
    try:
        key.verify(encode_dss_signature(r, s), message, _ECDSA)
    except InvalidSignature:
        return False
    return True


class PckChain:
    """Vouches for one platform at one patch level. None of it counts before `authenticate`."""

    def __init__(self, pem: bytes) -> None:
        with reading(_PCK, "malformed-quote"):
            self.certificates = tuple(load_chain(pem))
            issuer = common_name(self.certificates[1]) if len(self.certificates) > 1 else ""
            if issuer not in PCK_CAS:
                raise Refused("malformed-quote", f"No PCK CA follows {_PCK}.")
            extension = dcap_qvl.parse_pck_extension_from_pem(pem)
        self.ca = PCK_CAS[issuer]
        self.ppid: str = extension.ppid.hex()
        self.fmspc: str = extension.fmspc.hex()
        self.pce_id: str = extension.pce_id.hex()

    def authenticate(self, root: bytes) -> list[Period]:
        """Check the signatures up to `root`, and say when they hold. CRLs are not consulted."""
        with reading(_PCK, "malformed-quote"):
            roles = [[PCK_LEAF], list(PCK_CAS)]
            require_chain(self.certificates, roles, root, "the quote", "bad-signature")
            return [period_of(certificate) for certificate in self.certificates[:-1]]


read_pck_chain = lru_cache(maxsize=256)(PckChain)
