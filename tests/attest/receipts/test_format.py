"""The file: other people's tools read it, and no change to it goes unseen."""

import base64
import json
import random

import pytest
from msgspec.structs import replace
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, SSlibKey

from attest.errors import BadInput, Problem
from attest.receipts import MAX_RECEIPT_BYTES, open_receipt
from attest.wire.encoding import b64, unb64
from tests.attest.broker.harness import MEASUREMENT, refused
from tests.attest.receipts.support import OUTPUT, Owner, sha256, statement_in


def test_it_is_an_in_toto_statement_whose_parts_say_whose_word_they_are(owner, receipt):
    data = owner.sign(receipt)
    statement = statement_in(data)
    assert json.loads(data)["payloadType"] == "application/vnd.in-toto+json"
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"] == [
        {"name": "triage", "digest": {"mrenclave": MEASUREMENT}},
        {"name": "/out", "digest": {"sha256": sha256(OUTPUT)}},
    ]
    parts = ["format", "observed_by_broker", "asserted_by_enclave", "reported_by_host"]
    assert list(statement["predicate"]) == parts
    assert open_receipt(data, owner.identity) == receipt


def test_securesystemslib_and_we_accept_each_others_envelopes(owner, receipt):
    ours = json.loads(owner.sign(receipt))
    key = SSlibKey.from_crypto(owner.key.public_key(), ours["signatures"][0]["keyid"])
    theirs = Envelope.from_dict(ours)
    assert list(theirs.verify([key], 1)) == [key.keyid]

    theirs.signatures.clear()
    theirs.sign(CryptoSigner.generate_ecdsa())  # a witness's, which we pass over
    theirs.sign(CryptoSigner(owner.key, key))
    assert open_receipt(json.dumps(theirs.to_dict()).encode(), owner.identity) == receipt

    theirs.payload += b" "
    with pytest.raises(VerificationError):
        theirs.verify([key], 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_survives_an_editor_and_the_other_base64(owner, receipt, encoding):
    envelope = json.loads(owner.sign(receipt))
    for part, name in [(envelope, "payload"), (envelope["signatures"][0], "sig")]:
        part[name] = base64.urlsafe_b64encode(unb64(part[name])).decode().rstrip("=")
    saved = json.dumps(envelope, indent=2).replace("\n", "\r\n").encode(encoding)
    assert open_receipt(saved, owner.identity) == receipt


def test_any_changed_signed_byte_fails_with_a_reason(owner, receipt):
    chance, envelope = random.Random(7), json.loads(owner.sign(receipt))

    def changed(data, position):
        copy = bytearray(data)
        copy[position] ^= chance.randrange(1, 128)
        return bytes(copy)

    payload, kind = unb64(envelope["payload"]), envelope["payloadType"].encode()
    signature = unb64(envelope["signatures"][0]["sig"])
    places = [0, -1, *chance.sample(range(len(payload)), 200)]
    for change in [
        *({"payload": b64(changed(payload, at))} for at in places),
        *({"payloadType": changed(kind, at).decode()} for at in range(len(kind))),
        *({"signatures": [{"sig": b64(changed(signature, at))}]} for at in range(len(signature))),
        {"payload": b64(payload + b" ")},
        {"payload": b64(payload[:-1])},
        {"signatures": []},
    ]:
        with refused("receipt-signature", "changed after it was signed"):
            owner.verify(json.dumps(envelope | change).encode())


def test_damage_anywhere_but_the_key_hint_is_a_problem_and_never_a_crash(owner, receipt):
    chance, envelope = random.Random(8), json.loads(owner.sign(receipt))
    del envelope["signatures"][0]["keyid"]
    data = json.dumps(envelope, separators=(",", ":")).encode()
    ends = [*range(80), *range(len(data) - 140, len(data))]  # where the structure and padding are
    for at in [*ends, *chance.sample(range(len(data)), 100)]:
        other = chance.choice([byte for byte in range(256) if byte not in (data[at], *b"-_=")])
        for damaged in (data[:at], data[:at] + bytes([other]) + data[at + 1 :]):
            with pytest.raises(Problem, match=r"not a receipt|does not bear the signature"):
                owner.verify(damaged)


@pytest.mark.parametrize("data", [b"", b"[" * 10**5, b"{}", b"\xff\xfe{", b'{"payload": 1}'])
def test_another_file_is_no_receipt(owner, data):
    with pytest.raises(BadInput, match="not a receipt"):
        owner.verify(data)


def test_a_receipt_has_a_size_limit(owner):
    with pytest.raises(BadInput, match="larger than"):
        owner.verify(bytes(MAX_RECEIPT_BYTES + 1))


def test_a_newer_format_gets_a_clear_refusal_and_a_new_member_does_not(owner, receipt):
    statement = statement_in(owner.sign(receipt))
    statement["predicate"]["observed_by_broker"]["weather"] = "fine"
    assert owner.verify(owner.sign_statement(statement)).receipt == receipt
    statement |= {"predicateType": "urn:enclave-runner:receipt:v2", "predicate": {"format": 2}}
    with pytest.raises(BadInput, match=r"has format 2 .* this release reads 1.\nUpgrade"):
        owner.verify(owner.sign_statement(statement))


def test_only_this_brokers_receipt_passes_for_one(owner, receipt):
    with refused("receipt-signature", "another broker"):
        Owner(owner.vendor, owner.machine).verify(owner.sign(receipt))
    with refused("wrong-broker"):
        open_receipt(owner.sign(receipt), replace(owner.identity, simulated=False))
    statement = statement_in(owner.sign(receipt))
    with refused("malformed-receipt", "no in-toto statement"):
        owner.verify(owner.sign_statement(statement, "application/json"))
    statement["subject"][1]["digest"]["sha256"] = "0" * 64
    with refused("malformed-receipt", "subjects"):
        owner.verify(owner.sign_statement(statement))
