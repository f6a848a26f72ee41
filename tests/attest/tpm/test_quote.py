"""The quote verifier, on what a real TPM signs."""

import subprocess
from contextlib import closing

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tpm2_pytss import ESAPI, ESYS_TR, TPM2_ALG, TPM2B_PUBLIC, TPML_PCR_SELECTION, TPMT_SIG_SCHEME

from attest.errors import Refused
from attest.tpm import TpmPublic, load_attestation_key, verify_tpm_quote
from attest.tpm.pcr_files import read_pcrs
from attest.tpm.public import CONFINED, Attribute
from attest.tpm.quote import parse_tpm_quote
from enclave.testing import extend_pcr
from tests.attest.tpm.support import NONCE, arguments_of, mutations, refused, sha256, tool

AK = CONFINED | Attribute.SIGN | Attribute.USER_WITH_AUTH | Attribute.NO_DA
KEYS_OWN_SCHEME = TPMT_SIG_SCHEME(scheme=TPM2_ALG.NULL)


def make_key(esys, kind, attributes=AK):
    template = TPM2B_PUBLIC.parse(kind, objectAttributes=int(attributes))
    key, public, *_ = esys.create_primary(None, template, ESYS_TR.ENDORSEMENT)
    return key, public.marshal()


def quote_with(tpm, selection, kind="ecc256:ecdsa-sha256:null"):
    with closing(ESAPI(tpm.tcti)) as esys:
        key, public = make_key(esys, kind)
        quoted, signature = esys.quote(key, selection, NONCE)
        esys.flush_context(key)
    return {
        "message": bytes(quoted),
        "signature": signature.marshal(),
        "ak": load_attestation_key(public),
        "nonce": NONCE,
        "pcrs": read_pcrs(tool(tpm, "pcrread").encode()),
    }


def test_tpm2_checkquote_gives_the_same_verdicts(evidence, tpm, tmp_path):
    quote = arguments_of(evidence)
    (tmp_path / "ak").write_bytes(
        quote["ak"].public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
    )
    (tmp_path / "signature").write_bytes(quote["signature"])

    def save_pcrs():
        tool(tpm, "pcrread", "sha256:all", "-F", "serialized", "-o", tmp_path / "pcrs")
        return read_pcrs((tmp_path / "pcrs").read_bytes())

    def checkquote(message, nonce):
        (tmp_path / "message").write_bytes(message)
        words = f"tpm2_checkquote -u ak -m message -s signature -f pcrs -g sha256 -q {nonce.hex()}"
        return subprocess.run(words.split(), cwd=tmp_path, capture_output=True).returncode == 0

    assert save_pcrs() == quote["pcrs"]
    assert checkquote(quote["message"], NONCE)
    assert verify_tpm_quote(**quote) == (quote["pcrs"], None)

    assert not checkquote(quote["message"], bytes(32))
    with refused("tpm-nonce", NONCE.hex()):
        verify_tpm_quote(**quote | {"nonce": bytes(32)})

    changed = quote["message"][:-1] + bytes([quote["message"][-1] ^ 1])
    assert not checkquote(changed, NONCE)
    with refused("tpm-signature"):
        verify_tpm_quote(**quote | {"message": changed})

    extend_pcr(tpm.tcti, 7, sha256(b"another boot"))
    moved = save_pcrs()
    assert not checkquote(quote["message"], NONCE)
    with refused("pcr-mismatch"):
        verify_tpm_quote(**quote | {"pcrs": moved})


@pytest.mark.parametrize(
    "kind",
    [
        "rsa2048:rsassa-sha256:null",
        "rsa2048:rsapss-sha256:null",
        "ecc256:ecdsa-sha256:null",
        "ecc384:ecdsa-sha384:null",
        "ecc521:ecdsa-sha512:null",
    ],
)
def test_each_kind_of_key_over_several_banks(tpm, kind):
    extend_pcr(tpm.tcti, 7, sha256(b"boot"))
    verified = verify_tpm_quote(**quote_with(tpm, "sha384:17+sha256:0,7", kind))
    assert verified.pcrs == {
        "sha384": {17: b"\xff" * 48},
        "sha256": {0: bytes(32), 7: sha256(bytes(32) + sha256(b"boot"))},
    }


@pytest.mark.parametrize("nonce", [b"", NONCE[:16], NONCE + b"\0"])
def test_a_nonce_must_match_whole(evidence, nonce):
    with refused("tpm-nonce"):
        verify_tpm_quote(**arguments_of(evidence, nonce))


def test_a_bad_signature_refuses_keylime_cve_2023_3674(evidence):
    other_key = ec.generate_private_key(ec.SECP256R1()).public_key()
    with refused("tpm-signature"):
        verify_tpm_quote(**arguments_of(evidence) | {"ak": other_key})


def test_a_message_without_the_magic_is_no_quote_tpm2_tools_cve_2024_29038(tpm, evidence):
    """The real attestation key signs it for anyone, since it does not pose as the TPM's."""
    imitation = b"\xfe" + arguments_of(evidence)["message"][1:]
    with closing(ESAPI(tpm.tcti)) as esys:
        key, public = make_key(esys, "ecc256:ecdsa-sha256:null")
        digest, ticket = esys.hash(imitation, TPM2_ALG.SHA256, ESYS_TR.OWNER)
        signature = esys.sign(key, digest, KEYS_OWN_SCHEME, ticket).marshal()
    signed = {"message": imitation, "signature": signature, "ak": load_attestation_key(public)}
    with refused("not-a-tpm-quote", "magic"):
        verify_tpm_quote(**arguments_of(evidence) | signed)


def test_another_kind_of_statement_is_no_quote_tpm2_tools_ghsa_gwfg_w3jr_xh66(tpm):
    with closing(ESAPI(tpm.tcti)) as esys:
        key, public = make_key(esys, "ecc256:ecdsa-sha256:null")
        statement, signature = esys.certify(key, key, NONCE, KEYS_OWN_SCHEME)
    with refused("not-a-tpm-quote", "type 0x8017"):
        verify_tpm_quote(
            bytes(statement),
            signature.marshal(),
            ak=load_attestation_key(public),
            nonce=NONCE,
            pcrs={},
        )


def test_values_cannot_be_relabelled_tpm2_tools_cve_2024_29039(tpm):
    """PCR 16 can be reset and set at will. Its value must not pass for PCR 7's."""
    extend_pcr(tpm.tcti, 16, sha256(b"a good boot"))
    quote = quote_with(tpm, "sha256:16")
    with refused("pcr-mismatch", "covers PCR sha256:16"):
        verify_tpm_quote(**quote | {"pcrs": {"sha256": {7: quote["pcrs"]["sha256"][16]}}})


def test_unquoted_values_are_dropped_go_attestation_cve_2022_0317(tpm):
    quote = quote_with(tpm, "sha256:16")
    assert 7 in quote["pcrs"]["sha256"]
    assert verify_tpm_quote(**quote).pcrs == {"sha256": {16: bytes(32)}}


def test_a_quote_of_no_pcrs_is_refused(tpm):
    with refused("pcr-mismatch", "covers no PCR"):
        verify_tpm_quote(**quote_with(tpm, TPML_PCR_SELECTION()))


def test_changed_values_and_shifted_bytes_are_refused(evidence):
    quote = arguments_of(evidence)
    values = quote["pcrs"]["sha256"]
    with refused("pcr-mismatch", "not the ones"):
        verify_tpm_quote(**quote | {"pcrs": {"sha256": values | {7: sha256(b"")}}})
    with refused("pcr-mismatch", "no value of 32 bytes"):
        verify_tpm_quote(**quote | {"pcrs": {"sha256": values | {0: bytes(31), 1: bytes(33)}}})


@pytest.mark.parametrize(
    ("selection", "kind"),
    [("sha1:7", "ecc256:ecdsa-sha256:null"), ("sha256:7", "ecc256:ecdsa-sha1:null")],
)
def test_sha1_is_believed_only_when_allowed(tpm, selection, kind):
    quote = quote_with(tpm, selection, kind)
    with refused("weak-hash", "--allow-sha1"):
        verify_tpm_quote(**quote)
    assert list(verify_tpm_quote(**quote, allow_sha1=True).pcrs) == [selection.split(":")[0]]


def test_a_sha1_bank_beside_a_strong_one_is_dropped(tpm):
    assert verify_tpm_quote(**quote_with(tpm, "sha1:7+sha256:0")).pcrs == {"sha256": {0: bytes(32)}}


@pytest.mark.parametrize("flag", [*CONFINED, Attribute.SIGN, Attribute.DECRYPT], ids=repr)
def test_each_attribute_of_an_attestation_key_matters(identity, flag):
    public = identity.ak_public
    changed = public[:6] + (int.from_bytes(public[6:10]) ^ flag).to_bytes(4) + public[10:]
    assert TpmPublic.parse(changed).name != TpmPublic.parse(public).name
    with refused("not-attestation-key", flag.name):
        load_attestation_key(changed)


def test_a_key_has_the_name_that_the_tpm_gives_it(tpm, identity):
    name = TpmPublic.parse(identity.ak_public).name
    assert f"name: {name.hex()}" in tool(tpm, "readpublic", "-c", hex(identity.ak_handle))
    assert TpmPublic.parse(identity.ak_public[2:]).name == name


@pytest.mark.parametrize("part", ["message", "signature"])
def test_any_damage_is_refused(evidence, part):
    quote = arguments_of(evidence)
    for damaged in [*mutations(part, quote[part], 1000), quote[part] + b"\0", bytes(5000)]:
        with pytest.raises(Refused):
            verify_tpm_quote(**quote | {part: damaged})


def test_any_message_parses_or_is_refused(evidence):
    message = arguments_of(evidence)["message"]
    outcomes = set()
    for damaged in mutations(1, message, 3000):
        try:
            outcomes.add(type(parse_tpm_quote(damaged)).__name__)
        except Refused as refusal:
            outcomes.add(refusal.code)
    assert outcomes == {"UnverifiedTpmQuote", "malformed-tpm-quote", "not-a-tpm-quote"}


def test_a_damaged_key_is_refused_or_gets_another_name(tpm, identity):
    with closing(ESAPI(tpm.tcti)) as esys:
        _, rsa_public = make_key(esys, "rsa2048:rsassa-sha256:null")
    for public in (identity.ak_public, identity.ek_public, rsa_public):
        name, codes = TpmPublic.parse(public).name, set()
        for damaged in mutations(2, public[2:], 1000):
            try:
                assert TpmPublic.parse(damaged).name != name
            except Refused as refusal:
                codes.add(refusal.code)
        assert codes == {"malformed-tpm-key"}
