"""Files as people save them read as clean ones do, and any other bytes get a clear error."""

import base64
import json
import ssl
import struct
from contextlib import suppress
from random import Random

import pytest
from msgspec.structs import replace

from attest.base.inputs import decode_binary, decode_certificates
from attest.collateral import read_archive
from attest.collateral.archive import write_archive
from attest.errors import BadInput, Refused
from attest.sgx import MAX_COLLATERAL_BYTES, MAX_QUOTE_BYTES, Collateral, parse_quote, verify_quote
from tests.attest.sgx.support import NOW, mutated, quote_of, refusal

SPELLINGS = {
    "raw": lambda data: data,
    "hex": lambda data: data.hex().encode(),
    "0x, upper case": lambda data: f"0x{data.hex().upper()}\n".encode(),
    "colons": lambda data: data.hex(":").encode(),
    "C array": lambda data: ", ".join(f"0x{byte:02x}" for byte in data).encode(),
    "wrapped hex, CRLF": lambda data: data.hex("\n", -30).replace("\n", "\r\n").encode(),
    "hex, BOM": lambda data: data.hex().encode("utf-8-sig"),
    "hex, UTF-16": lambda data: f"{data.hex()}\r\n".encode("utf-16"),
    "base64": base64.b64encode,
    "wrapped base64": base64.encodebytes,
    "unpadded base64url": lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
    "JSON string": lambda data: json.dumps(base64.b64encode(data).decode()).encode(),
    "PEM": lambda data: ssl.DER_cert_to_PEM_cert(data).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_bytes(spelling, platform, vendor):
    quote, spell = quote_of(platform), SPELLINGS[spelling]
    assert decode_binary(spell(quote), "it") == quote
    assert decode_certificates(spell(vendor.root), "it") == [vendor.root]


def test_chains_are_split_however_they_were_saved(vendor):
    ders = [vendor.pck_ca.certificate_der, vendor.root]
    pem = vendor.pck_ca.to_pem() + "subject=Société\n" + vendor.root_ca.certificate_pem
    for saved in [
        pem.encode(),
        pem.encode("latin-1"),
        pem.replace("\n", "\r\n").encode("utf-16"),
        pem.encode() + b"\0",
        json.dumps(pem).encode(),
        base64.b64encode(pem.encode()),
        b"".join(ders),
        b"".join(ders) + b"\xff" * 99,
    ]:
        assert decode_certificates(saved, "the chain") == ders


@pytest.mark.parametrize(
    ("decode", "data", "words"),
    [
        (decode_binary, b"", "nothing in the file"),
        (decode_binary, b" \r\n", "nothing in the file"),
        (decode_binary, b"abc", "odd number"),
        (decode_binary, b"<html>Not found</html>", "neither hex nor base64"),
        (decode_binary, b"-----BEGIN A-----\nAAAA\n-----END A-----\n" * 2, "2 PEM blocks"),
        (decode_certificates, b"-----BEGIN CERTIFICATE-----\nAAAA", "cut short"),
        (decode_certificates, b"\x30\x82\x01\x00\x00", "cut short"),
        (decode_certificates, b"\x01\x02\x03", "no certificate"),
    ],
)
def test_what_cannot_be_decoded_says_why(decode, data, words):
    with pytest.raises(BadInput, match=words):
        decode(data, "the file")


def test_collateral_reads_the_same_however_it_was_saved(collateral):
    document = json.loads(collateral.to_json())
    crl = collateral.pck_crl
    for saved in [
        collateral.to_json(),
        json.dumps(document, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(document).encode("utf-16"),
        json.dumps(document | {"pck_crl": list(crl)}).encode(),
        json.dumps(document | {"pck_crl": SPELLINGS["PEM"](crl).decode()}).encode(),
    ]:
        assert Collateral.from_json(saved) == collateral
        assert read_archive(saved) == [collateral]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"{}", "missing required field"),
        (b"[]", "Expected `object`"),
        (b'{"pck_crl": 7}', "pck_crl is not hex"),
        (b'{"pck_crl": [256]}', "range"),
        (b'{"a":' + b"[" * 100_000, "Cannot read"),
        (b'{"format": 2, "collateral": []}', "format 2; this release reads 1"),
        (b"{}" + b" " * MAX_COLLATERAL_BYTES, "larger than"),
    ],
    ids=range(7),
)
def test_unusable_collateral_says_why(data, words):
    with pytest.raises(BadInput, match=words):
        read_archive(data)


def test_a_quote_cut_anywhere_is_malformed(platform):
    quote = quote_of(platform)
    for length in range(len(quote)):
        assert refusal(parse_quote, quote[:length]).code == "malformed-quote"


def test_a_quote_may_be_padded_up_to_the_limit(vendor, platform, collateral):
    padded = quote_of(platform).ljust(MAX_QUOTE_BYTES, b"\0")
    assert verify_quote(padded, collateral, at=NOW, root=vendor.root).ppid == platform.ppid
    assert "the limit is" in refusal(parse_quote, padded + b"\0").cause


def test_no_mutation_crashes_the_verifier_or_changes_what_it_proves(vendor, platform, collateral):
    random, quote, codes = Random(3), quote_of(platform), set()
    truth = verify_quote(quote, collateral, at=NOW, root=vendor.root)
    for _ in range(800):
        try:
            proved = verify_quote(mutated(quote, random), collateral, at=NOW, root=vendor.root)
        except Refused as refused:
            codes.add(refused.code)
        else:
            assert proved == truth
    assert codes >= {"malformed-quote", "bad-signature"}


def test_no_mutation_inside_a_certificate_crashes_the_verifier(vendor, platform, collateral):
    random, codes = Random(4), set()
    chain = parse_quote(quote_of(platform)).certification_data
    start = platform.certification[: -len(chain) - 4]
    for _ in range(600):
        ders, index = decode_certificates(chain, "it"), random.randrange(3)
        ders[index] = mutated(ders[index], random)
        pem = b"".join(map(SPELLINGS["PEM"], ders))
        liar = replace(platform, certification=start + struct.pack("<I", len(pem)) + pem)
        try:
            proved = verify_quote(quote_of(liar), collateral, at=NOW, root=vendor.root)
        except Refused as refused:
            codes.add(refused.code)
        else:
            assert proved.ppid == platform.ppid
    assert codes >= {"malformed-quote", "bad-signature"}


def test_no_mutation_crashes_a_decoder(vendor, collateral):
    random, decoded = Random(5), 0
    for _ in range(1000):
        saved = mutated(random.choice(list(SPELLINGS.values()))(vendor.root), random)
        archive = mutated(
            random.choice([write_archive([collateral]), collateral.to_json()]), random
        )
        for decode, *args in [
            (decode_binary, saved, "it"),
            (decode_certificates, saved, "it"),
            (read_archive, archive),
        ]:
            with suppress(BadInput):
                decoded += bool(decode(*args))
    assert 0 < decoded < 3000
