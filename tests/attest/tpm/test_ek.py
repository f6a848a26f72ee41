"""EK certificates and their chains."""

from datetime import UTC, datetime, timedelta

import pytest
from asn1crypto import keys, parser
from asn1crypto import x509 as asn1
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from attest.base.certificates import Credential, issue, key_usage
from attest.errors import BadInput, Refused
from attest.tpm import MAX_INTERMEDIATES, TpmPublic, verify_ek_certificate
from attest.tpm.public import spki_of
from enclave.host.tpm.enrolment import endorsement
from sim.tpm.vendor import TpmVendor
from tests.attest.tpm.support import mutations, refused

NOW = datetime.now(UTC)
YESTERYEAR = {"not_before": NOW - timedelta(days=700), "not_after": NOW - timedelta(days=365)}
ROOT = Credential.create("root", ca=True)


@pytest.fixture
def ek(identity):
    return TpmPublic.parse(identity.ek_public)


def certify(key, issuer=ROOT, extensions=(), **options):
    extensions = [key_usage("key_agreement"), *extensions]
    return issue("ek", key, issuer, extensions=extensions, **options).public_bytes(Encoding.DER)


def verify(der, *between, **options):
    defaults = {"roots": [ROOT.certificate_der], "at": NOW}
    chain = [each.certificate_der for each in between]
    return verify_ek_certificate(der, **{"intermediates": chain} | defaults | options)


def resigned(der, change, algorithm):
    """A certificate that `cryptography` would not write, properly signed by the root."""
    certificate = asn1.Certificate.load(der)
    body = certificate["tbs_certificate"]
    body["signature"] = {"algorithm": f"{algorithm.name}_ecdsa"}
    signed = parser.emit(0, 1, 16, change(parser.parse(body.dump(force=True))[4]))
    signature = parser.emit(0, 0, 3, b"\0" + ROOT.key.sign(signed, ec.ECDSA(algorithm)))
    return parser.emit(0, 1, 16, signed + body["signature"].dump() + signature)


def test_a_manufactured_tpm_chains_to_its_vendor_alone(identity, ek, tpm_vendor):
    given = {"der": identity.ek_certificate, "intermediates": identity.ek_chain, "ek": ek}
    verified = verify(**given, roots=[tpm_vendor.root])
    assert (verified.role, verified.spki) == ("endorsement-key", ek.spki)
    assert (verified.root, verified.tpm["model"]) == ("CN=Simulated TPM Vendor Root", "swtpm")
    with refused("ek-signature"):
        verify(**given, roots=[TpmVendor.create().root])
    with refused("untrusted-ek", "ends at 'CN=Simulated TPM Vendor Root'"):
        verify(**given)


def test_a_certificate_vouches_for_its_own_key_alone_keylime_cve_2021_3406(
    identity, tpm_vendor, blank_tpm
):
    uncertified = TpmPublic.parse(endorsement(blank_tpm.tcti).ek_public)
    with refused("ek-mismatch"):
        verify(
            identity.ek_certificate,
            roots=[tpm_vendor.root],
            intermediates=identity.ek_chain,
            ek=uncertified,
        )


def test_no_roots_means_no_trust(ek):
    with refused("untrusted-ek", "No TPM vendor"):
        verify(certify(ek.key), ROOT, roots=[])


def test_a_root_sent_by_the_host_is_not_trusted(ek):
    own = Credential.create("own", ca=True)
    with refused("untrusted-ek", "no trusted root"):
        verify(certify(ek.key, own), own)


def test_a_chain_may_come_in_any_order_among_namesakes(ek):
    upper = Credential.create("upper", ROOT, ca=True)
    lower, namesake = (Credential.create("lower", upper, ca=True) for _ in range(2))
    assert verify(certify(ek.key, lower), upper, namesake, lower, ek=ek).root == "CN=root"


@pytest.mark.parametrize(
    ("options", "code", "why"),
    [
        ({"extensions": [key_usage("key_cert_sign")]}, "untrusted-ek", "not allowed to issue"),
        ({"ca": True, "extensions": [key_usage("crl_sign")]}, "untrusted-ek", "not allowed"),
        ({"ca": True, **YESTERYEAR}, "ek-expired", "CN=between"),
        (
            {"ca": True, "extensions": [(x509.InhibitAnyPolicy(0), True)]},
            "untrusted-ek",
            "unknown critical extension",
        ),
    ],
)
def test_an_unfit_issuer_breaks_the_chain(ek, options, code, why):
    between = Credential.create("between", ROOT, **options)
    with refused(code, why):
        verify(certify(ek.key, between), between)


def test_a_factory_cannot_appoint_another(ek, tpm_vendor):
    factory = tpm_vendor.make_factory().credential
    deputy = Credential.create("deputy", factory, ca=True)
    with refused("untrusted-ek", "longer than"):
        verify(certify(ek.key, deputy), deputy, factory, roots=[tpm_vendor.root])


def test_time_is_an_argument(ek):
    with refused("ek-expired"):
        verify(certify(ek.key, **YESTERYEAR))
    with refused("ek-expired"):
        verify(certify(ek.key), at=NOW - timedelta(days=2))


@pytest.mark.parametrize(
    ("options", "role"),
    [
        ({"ca": True}, "authority"),
        ({"extensions": [key_usage("digital_signature")]}, "signing-key"),
    ],
)
def test_other_certificates_of_a_vendor_do_not_enrol(ek, options, role):
    der = certify(ek.key, **options)
    assert verify(der).role == role
    with refused("not-endorsement-key", role):
        verify(der, ek=ek)


def test_a_vendors_web_server_is_no_tpm(ek):
    def meant_for(purpose):
        usage = x509.ExtendedKeyUsage([x509.ObjectIdentifier(purpose)])
        return certify(ek.key, extensions=[(usage, False)])

    assert verify(meant_for("2.23.133.8.1"), ek=ek).role == "endorsement-key"
    web_server = meant_for("1.3.6.1.5.5.7.3.1")
    assert verify(web_server).role == "other"
    with refused("not-endorsement-key", "other"):
        verify(web_server, ek=ek)


def test_a_short_key_is_refused():
    with refused("untrusted-ek", "too short"):
        verify(certify(rsa.generate_private_key(65537, 1024).public_key()))


def test_a_sha1_signature_is_believed_only_when_allowed(ek):
    der = resigned(certify(ek.key), lambda body: body, hashes.SHA1())
    with refused("weak-hash"):
        verify(der)
    assert verify(der, allow_sha1=True).spki == ek.spki


def test_padding_and_the_nv_header_are_passed_over(ek):
    der = certify(ek.key)
    header = b"\x10\x01\x00" + (len(der) + 2).to_bytes(2) + b"\x10\x02"
    for shipped in (der + b"\xff" * 300, der + bytes(300), header + der + bytes(9)):
        assert verify(shipped, ek=ek) == verify(der)


def test_an_rsa_key_may_be_labelled_oaep():
    key = rsa.generate_private_key(65537, 2048).public_key()
    plain = spki_of(key)
    label = bytes.fromhex("300d06092a864886f70d0101073000")  # id-RSAES-OAEP, default parameters
    oaep = parser.emit(0, 1, 16, label + keys.PublicKeyInfo.load(plain)["public_key"].dump())
    der = resigned(certify(key), lambda body: body.replace(plain, oaep), hashes.SHA256())
    assert oaep in der
    assert verify(der).spki == plain


def test_sizes_are_limited_and_a_bad_root_is_the_callers_fault(ek):
    der = certify(ek.key)
    with refused("malformed-certificate", "limit of 16 certificates"):
        verify(der, *[ROOT] * (MAX_INTERMEDIATES + 1))
    with refused("malformed-certificate", "limit of 16,384 bytes"):
        verify(der + bytes(16384))
    with pytest.raises(BadInput, match="trusted root 2"):
        verify(der, roots=[ROOT.certificate_der, b"junk"])


def test_damage_is_refused_or_changes_no_claim(identity):
    roots = identity.ek_chain
    genuine, codes = verify(identity.ek_certificate, roots=roots), set()
    for damaged in mutations(4, identity.ek_certificate, 600):
        try:
            assert verify(damaged, roots=roots) == genuine
        except Refused as refusal:
            codes.add(refusal.code)
    assert codes >= {"malformed-certificate", "ek-signature", "untrusted-ek"}
