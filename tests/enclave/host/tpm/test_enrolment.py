"""Enrolment, on TPMs that are provisioned as real hosts' are."""

import subprocess
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from tpm2_pytss import ESAPI, ESYS_TR, TPM2B_PUBLIC, TSS2_Exception
from tpm2_pytss.internal.templates import ek_template

from attest.base.certificates import issue, key_usage
from attest.errors import BadInput, Unavailable
from attest.tpm import TpmPublic, make_credential, verify_ek_certificate
from enclave.host.tpm.enrolment import activate, endorsement
from sim.tpm.software import SoftwareTpm
from tests.attest.tpm.support import refused, tool

SECRET = bytes(range(32))


def challenge(identity, ak_public=None):
    name = TpmPublic.parse(ak_public or identity.ak_public).name
    return make_credential(TpmPublic.parse(identity.ek_public), name, SECRET)


def store(tpm, folder, index, data, size=None, attributes="ownerwrite|ownerread|authread|no_da"):
    tool(tpm, "nvdefine", hex(index), "-s", size or len(data), "-a", attributes)
    if data:
        (folder / "nv").write_bytes(data)
        tool(tpm, "nvwrite", hex(index), "-C", "o", "-i", folder / "nv")


def certify_ek(tpm, kind, issuer, handle=None, **dates):
    with closing(ESAPI(tpm.tcti)) as esys:
        template = ek_template.lookup(kind).template
        key, public, *_ = esys.create_primary(None, template, ESYS_TR.ENDORSEMENT)
        if handle:
            esys.evict_control(ESYS_TR.OWNER, key, handle)
        esys.flush_context(key)
    usage = [key_usage("key_agreement", "key_encipherment")]
    key = TpmPublic.parse(public.marshal()).key
    certificate = issue("ek", key, issuer, extensions=usage, **dates)
    return certificate.public_bytes(Encoding.DER)


def handles(tpm, kind):
    return tool(tpm, "getcap", f"handles-{kind}").split()[1::2]


@pytest.mark.parametrize(
    ("kind", "index", "handle"),
    [
        ("EK-RSA2048", 0x01C00002, 0x81010001),
        ("EK-ECC256", 0x01C0000A, None),
        ("EK-HIGH-ECC256", 0x01C00014, None),
        ("EK-HIGH-ECC384", 0x01C00016, 0x81010016),
        ("EK-HIGH-ECC521", 0x01C00018, None),
        pytest.param("EK-HIGH-RSA2048", 0x01C00012, None, marks=pytest.mark.slow),
        pytest.param("EK-HIGH-RSA3072", 0x01C0001C, None, marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_ek_is_found_and_activates(
    blank_tpm, tmp_path, tpm_vendor, kind, index, handle
):
    certificate = certify_ek(blank_tpm, kind, tpm_vendor.credential, handle)
    store(blank_tpm, tmp_path, index, certificate.ljust(1600, b"\xff"))
    found = endorsement(blank_tpm.tcti)
    assert (found.ek_certificate, found.ek_chain) == (certificate, [])
    ek = TpmPublic.parse(found.ek_public)
    verify_ek_certificate(certificate, roots=[tpm_vendor.root], ek=ek, at=datetime.now(UTC))
    assert activate(blank_tpm.tcti, found, *challenge(found)) == SECRET
    assert handles(blank_tpm, "transient") == handles(blank_tpm, "loaded-session") == []


def test_a_tpm_with_no_certificate_offers_the_standard_rsa_ek(blank_tpm, tmp_path):
    tool(blank_tpm, "createek", "-G", "rsa", "-c", "0x81010001", "-u", tmp_path / "ek")
    found = endorsement(blank_tpm.tcti)
    assert (found.ek_public, found.ek_certificate) == ((tmp_path / "ek").read_bytes(), None)
    assert activate(blank_tpm.tcti, found, *challenge(found)) == SECRET


def test_a_tpm_that_outlives_its_certificate_offers_the_same_ek_for_approval(
    blank_tpm, tmp_path, tpm_vendor
):
    ended = datetime.now(UTC) - timedelta(days=1)
    dates = {"not_before": ended - timedelta(days=3653), "not_after": ended}
    expired = certify_ek(blank_tpm, "EK-ECC256", tpm_vendor.credential, **dates)
    store(blank_tpm, tmp_path, 0x01C0000A, expired)
    found = endorsement(blank_tpm.tcti)
    assert found.ek_certificate is None
    assert TpmPublic.parse(found.ek_public).spki in expired
    assert activate(blank_tpm.tcti, found, *challenge(found)) == SECRET


def test_stale_and_unwritten_certificates_are_passed_over(
    blank_tpm, tmp_path, tpm_vendor, identity
):
    store(blank_tpm, tmp_path, 0x01C0000A, identity.ek_certificate)  # another TPM's
    store(blank_tpm, tmp_path, 0x01C00014, b"", size=600)
    own = certify_ek(blank_tpm, "EK-HIGH-ECC384", tpm_vendor.credential)
    store(blank_tpm, tmp_path, 0x01C00016, own)
    chain = identity.ek_chain[0] + tpm_vendor.root
    store(blank_tpm, tmp_path, 0x01C00100, chain[:600])
    store(blank_tpm, tmp_path, 0x01C00101, chain[600:] + bytes(50))
    found = endorsement(blank_tpm.tcti)
    assert (found.ek_certificate, found.ek_chain) == (own, [*identity.ek_chain, tpm_vendor.root])


@pytest.mark.slow
def test_a_tpm_from_swtpm_setup_enrols(tmp_path):
    setup = ["swtpm_setup", "--tpm2", "--tpmstate", tmp_path, "--createek", "--config", "/dev/null"]
    subprocess.run(setup, check=True, capture_output=True)
    with SoftwareTpm(tmp_path) as tpm:
        found = endorsement(tpm.tcti)
        assert activate(tpm.tcti, found, *challenge(found)) == SECRET


def test_enrolling_again_finds_the_same_key(tpm, identity):
    assert endorsement(tpm.tcti) == identity
    assert handles(tpm, "persistent") == [hex(identity.ak_handle)]
    TpmPublic.parse(identity.ak_public).require_attestation_key()


def occupy(tpm, wanted):
    """Persist somebody else's key at these handles, until the TPM is full."""
    with closing(ESAPI(tpm.tcti)) as esys:
        key, *_ = esys.create_primary(None, TPM2B_PUBLIC.parse("ecc256"))
        with suppress(TSS2_Exception):
            for handle in wanted:
                esys.evict_control(ESYS_TR.OWNER, key, handle)
        esys.flush_context(key)


def test_the_handles_of_others_are_left_alone(tpm, identity):
    ours = hex(identity.ak_handle)
    tool(tpm, "evictcontrol", "-c", ours)
    occupy(tpm, [0x81010001, 0x81010002, identity.ak_handle])
    before = tool(tpm, "readpublic", "-c", ours)
    assert endorsement(tpm.tcti) == identity._replace(ak_handle=identity.ak_handle + 1)
    assert tool(tpm, "readpublic", "-c", ours) == before
    assert len(handles(tpm, "persistent")) == 4


def test_a_full_tpm_says_how_to_make_room(tpm, identity):
    tool(tpm, "evictcontrol", "-c", hex(identity.ak_handle))
    occupy(tpm, range(0x81000000, 0x81000400))
    with pytest.raises(Unavailable, match="tpm2_evictcontrol"):
        endorsement(tpm.tcti)
    assert handles(tpm, "transient") == []


def test_a_tpm_with_a_password_says_so(tpm):
    tool(tpm, "changeauth", "-c", "endorsement", "set by the administrator")
    with pytest.raises(Unavailable, match="passwords to be empty"):
        endorsement(tpm.tcti)


def test_only_the_tpm_with_both_keys_recovers_the_secret(tpm, identity, tpm_vendor, tmp_path):
    tpm_vendor.make_factory().manufacture(tmp_path)
    with SoftwareTpm(tmp_path) as other_tpm:
        other = endorsement(other_tpm.tcti)
        mixed = challenge(identity, ak_public=other.ak_public)
        for running, own in ((tpm, identity), (other_tpm, other)):
            with refused("activation-failed"):
                activate(running.tcti, own, *mixed)
    assert activate(tpm.tcti, identity, *challenge(identity)) == SECRET


def test_unusable_challenges_and_keys(tpm, identity):
    ek, ak = TpmPublic.parse(identity.ek_public), TpmPublic.parse(identity.ak_public)
    with pytest.raises(BadInput, match="not a TPM credential"):
        activate(tpm.tcti, identity, b"\xff\xff", b"")
    with pytest.raises(BadInput, match="1 to 32 bytes"):
        make_credential(ek, ak.name, bytes(33))
    with refused("not-endorsement-key", "lacks DECRYPT"):
        make_credential(ak, ak.name, SECRET)
