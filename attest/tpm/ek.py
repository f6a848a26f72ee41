"""Verifies the certificate of an endorsement key. To accept one, all of this must hold:

1. There is at least one trusted root. With none, nothing is trusted.
2. The certificate is for the very key that the credential will be encrypted to, and certifies it
   as an endorsement key. EK certificates are public, so showing one proves nothing.
3. A path of signatures leads from it to a trusted root, through authorities alone.
4. Every certificate on that path is in date, has a strong key and no critical extension that we
   do not know; and no signature rests on SHA-1, unless the caller allows that.

Revocation lists are not consulted. A genuine TPM is not thereby the owner's: policy decides that.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

from attest.errors import BadInput, Refused
from attest.tpm.public import TpmPublic, is_signed, spki_of
from attest.tpm.structures import weak_hash

if TYPE_CHECKING:
    from attest.tpm.certificate import Certificate

MAX_INTERMEDIATES = 16

Role = Literal["endorsement-key", "signing-key", "authority", "other"]

_EK_PURPOSE = "2.23.133.8.1"  # tcg-kp-EKCertificate


class VerifiedEk(NamedTuple):
    """What a trusted vendor certified."""

    role: Role  # always "endorsement-key" if `ek` was given
    spki: bytes
    serial: int
    subject: str  # empty on most chips
    issuer: str
    root: str  # the subject of the trusted certificate that it leads to
    not_before: datetime
    not_after: datetime
    tpm: Mapping[str, str]  # "manufacturer", "model" and "version", where the vendor gives them


def verify_ek_certificate(
    der: bytes,
    *,
    roots: Sequence[bytes],
    intermediates: Sequence[bytes] = (),
    ek: TpmPublic | None = None,
    at: datetime,
    allow_sha1: bool = False,
) -> VerifiedEk:
    """Each of `roots` is trusted as it is, self-signed or not; `intermediates` are not trusted.

    Enrolment must pass `ek`. Without it, this says only what the vendor certified: see `role`.
    """
    from attest.tpm.certificate import Certificate  # its ASN.1 tables are slow to load

    if not roots:  # 1
        raise Refused(
            "untrusted-ek",
            "No TPM vendor is trusted, so no EK certificate can be.",
            "Add the root certificate of the TPM's vendor.",
        )
    if len(intermediates) > MAX_INTERMEDIATES:
        raise Refused(
            "malformed-certificate",
            f"The EK's chain has more than the limit of {MAX_INTERMEDIATES} certificates.",
        )
    try:
        anchors = [Certificate.parse(root, f"trusted root {n}") for n, root in enumerate(roots, 1)]
    except Refused as refusal:  # the caller's mistake, and not the TPM's
        raise BadInput(refusal.cause, refusal.remedy) from None
    leaf = Certificate.parse(der, "the EK certificate")
    if ek is not None:  # 2
        _check_binding(leaf, ek)
    helpers = [Certificate.parse(each, "a certificate in the EK's chain") for each in intermediates]
    path = _find_path(leaf, anchors, helpers, at, allow_sha1)  # 3, 4
    return VerifiedEk(
        role=_role(leaf),
        spki=spki_of(leaf.key),
        serial=leaf.serial,
        subject=leaf.subject.text,
        issuer=leaf.issuer.text,
        root=path[-1].subject.text,
        not_before=leaf.not_before,
        not_after=leaf.not_after,
        tpm=leaf.tpm,
    )


def _role(certificate: "Certificate") -> Role:
    if certificate.is_authority:
        return "authority"
    usage = certificate.key_usage
    if usage is not None and usage.isdisjoint({"key_encipherment", "key_agreement"}):
        return "signing-key"
    # An EK's certificate need name no purpose. One that names only others is for a key in software.
    is_for_ek = certificate.purposes is None or _EK_PURPOSE in certificate.purposes
    return "endorsement-key" if is_for_ek else "other"


def _check_binding(leaf: "Certificate", ek: TpmPublic) -> None:
    ek.require_endorsement_key()
    if spki_of(leaf.key) != ek.spki:
        raise Refused(
            "ek-mismatch",
            "The EK certificate is for another key than this endorsement key.",
            "Send the certificate that this TPM holds for this key.",
        )
    if (role := _role(leaf)) != "endorsement-key":
        raise Refused(
            "not-endorsement-key", f"The certificate's role is '{role}', not 'endorsement-key'."
        )


def _find_path(
    leaf: "Certificate",
    anchors: Sequence["Certificate"],
    helpers: Sequence["Certificate"],
    at: datetime,
    allow_sha1: bool,
) -> list["Certificate"]:
    """Breadth first, with each helper used once, so that a hostile chain cannot cost much."""
    if fault := _own_fault(leaf, at):
        raise fault
    trusted = {anchor.der for anchor in anchors}
    if leaf.der in trusted:
        return [leaf]
    unused = {candidate.der: candidate for candidate in [*anchors, *helpers]}
    paths = [[leaf]]
    for path in paths:
        named = path[-1].issuer.comparable
        for issuer in [each for each in unused.values() if each.subject.comparable == named]:
            if problem := _link_fault(path, issuer, allow_sha1) or _own_fault(issuer, at):
                # A vendor's other key of the same name explains less than any other fault.
                fault = problem if not fault or fault.code == "ek-signature" else fault
            elif issuer.der in trusted:
                return [*path, issuer]
            else:
                paths.append([*path, unused.pop(issuer.der)])
    raise fault or Refused(
        "untrusted-ek",
        f"The EK certificate leads to no trusted root: its chain ends at "
        f"'{paths[-1][-1].issuer.text}'.",
        "If you trust that vendor, add its root and intermediate certificates.",
    )


def _link_fault(
    path: Sequence["Certificate"], issuer: "Certificate", allow_sha1: bool
) -> Refused | None:
    child, name = path[-1], issuer.subject.text
    scheme, hash_name = child.signature_scheme, child.signature_hash
    if not is_signed(issuer.key, scheme, hash_name, child.signature, child.signed):
        return Refused(
            "ek-signature",
            f"A certificate in the EK's chain names '{name}' as its issuer, "
            "but its signature does not verify under that issuer's key.",
            "It was changed, or comes from another authority of the same name.",
        )
    may_sign = issuer.key_usage is None or "key_cert_sign" in issuer.key_usage
    if not (issuer.is_authority and may_sign):
        return Refused("untrusted-ek", f"'{name}' is not allowed to issue certificates.")
    if issuer.path_length is not None and len(path) - 1 > issuer.path_length:
        return Refused("untrusted-ek", f"The EK's chain is longer than '{name}' allows.")
    if hash_name == "sha1" and not allow_sha1:
        return weak_hash(f"A signature by '{name}'")
    return None


def _own_fault(certificate: "Certificate", at: datetime) -> Refused | None:
    subject = certificate.subject.text
    name = f"The certificate of '{subject}'" if subject else "The EK certificate"
    if not certificate.not_before <= at <= certificate.not_after:
        return Refused(
            "ek-expired",
            f"{name} is valid from {certificate.not_before:%Y-%m-%d} "
            f"to {certificate.not_after:%Y-%m-%d}, and not on {at:%Y-%m-%d}.",
            "Check the clock. `enclave verify ek --at` judges it as of another time.",
        )
    if not certificate.has_strong_key:
        return Refused("untrusted-ek", f"{name} has a key that is too short.")
    if certificate.unknown_critical:
        return Refused(
            "untrusted-ek",
            f"{name} has an unknown critical extension: {', '.join(certificate.unknown_critical)}.",
        )
    return None
