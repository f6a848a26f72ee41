import json
import random
from itertools import pairwise

import pytest

from enclave.guest.console import Kept
from enclave.guest.masking import FREE_BYTES, Masker

KEY = b"sk-0123456789abcdef"
PEM = "-----BEGIN KEY-----\nMIIé\n-----END KEY-----\n".encode()


def masked(secrets, *writes):
    masker = Masker(secrets)
    return b"".join([*map(masker.feed, writes), masker.feed(b"", last=True)])


@pytest.mark.parametrize("cut", range(len(KEY) + 1))
def test_a_secret_is_masked_wherever_a_write_ends(cut):
    shown = KEY[:cut] if cut <= FREE_BYTES else b""
    assert masked({KEY: "k"}, b"<" + KEY[:cut], KEY[cut:] + b">") == b"<%s[secret k]>" % shown


@pytest.mark.parametrize(
    "text", [b"Name: ", b"working... s", b"ask-", b"sk-0 is not it", b"-----\n"]
)
def test_ordinary_output_is_not_held_back(text):
    assert Masker({KEY: "k", PEM: "pem"}).feed(text) == text


def test_a_false_start_is_passed_on_in_the_end():
    assert masked({KEY: "k"}, KEY[:9], b"!", KEY[:9]) == KEY[:9] + b"!" + KEY[:9]


@pytest.mark.parametrize("spell", [str, str.strip, repr, json.dumps, lambda s: repr(s.encode())])
def test_the_spellings_of_logs_and_tracebacks_are_masked(spell):
    shown = masked({PEM: "pem"}, spell(PEM.decode()).encode())
    assert b"[secret pem]" in shown
    assert b"MII" not in shown


def test_a_rotated_secret_is_masked_with_its_old_value():
    secrets = {KEY: "k"}
    masker = Masker(secrets)
    assert masker.feed(b"second value\n") == b"second value\n"
    secrets[b"second value"] = "k"
    assert masker.feed(b"second value " + KEY) == b"[secret k] [secret k]"


def test_overlapping_secrets_never_pass_however_they_are_cut():
    chance = random.Random(3)
    for _ in range(1500):
        secrets = {bytes(chance.choices(b"01", k=chance.randint(4, 9))): "k" for _ in range(3)}
        text = bytes(chance.choices(b"01 ", [5, 5, 1], k=40))
        cuts = [0, *sorted(chance.sample(range(40), chance.randint(0, 30))), 40]
        shown = masked(secrets, *(text[a:b] for a, b in pairwise(cuts)))
        assert not any(secret in shown for secret in secrets)
        assert (shown == text) == (not any(secret in text for secret in secrets))
        assert shown.count(b" ") - shown.count(b"[") == text.count(b" ")


def test_a_flooded_sealed_console_keeps_its_start_and_its_end():
    kept = Kept(8 * 2**20, 8 * 2**20)
    for data in [b"first", *[bytes(2**20)] * 20, b"Traceback"]:
        kept.take(data)
    content = kept.content()
    assert (content[:5], content[-9:]) == (b"first", b"Traceback")
    assert b"%s bytes are left out" % f"{20 * 2**20 + 14 - 16 * 2**20:,}".encode() in content
