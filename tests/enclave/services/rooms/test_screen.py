import base64
import codecs
import json
import random
import unicodedata
from urllib.parse import quote

import pytest

from enclave.guest.room.screen import find_secret, plain_text

ENCODINGS = {
    "plain": lambda data: data,
    "upper case": bytes.upper,
    "hex": lambda data: data.hex(":").upper().encode(),
    "base64 in lines": base64.encodebytes,
    "base64url": base64.urlsafe_b64encode,
    "base32": base64.b32encode,
    "percent": lambda data: quote(data, safe="").encode(),
    "every byte escaped": lambda data: "".join(f"\\x{byte:02x}" for byte in data).encode(),
    "json": lambda data: json.dumps(data.decode()).encode(),
    "repr": lambda data: repr(data).encode(),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "reversed": lambda data: data[::-1],
    "rot13": lambda data: codecs.encode(data.decode(), "rot13").encode(),
    "spaced": lambda data: "\u200b ".join(data.decode()).encode(),
    "coloured": lambda data: "\x1b[1;31m".join(data.decode()).encode(),
}


def text(chance, length):
    return bytes(chance.choices(b'abcdefXYZnrt0123456789-_/+="\n', k=length))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_secret_is_found_at_any_offset_and_nothing_else_is(encoding):
    chance = random.Random(encoding)
    for _ in range(100):
        secret, other = (b"sk" + text(chance, chance.randrange(20, 80)) for _ in range(2))
        before, after = (text(chance, chance.randrange(12)) for _ in range(2))
        assert find_secret(ENCODINGS[encoding](before + secret + after), {secret: "key"}) == "key"
        assert find_secret(ENCODINGS[encoding](before + other + after), {secret: "key"}) is None


def test_short_and_binary_secrets_are_found_as_they_are():
    secrets = {b"4711\n": "pin", bytes(range(128, 160)): "raw", "пароль".encode(): "word"}
    for value, name in secrets.items():
        assert find_secret(b"<" + value.strip() + b">", secrets) == name
    assert find_secret(bytes(range(128, 160)).hex().encode(), secrets) == "raw"
    assert find_secret(b"4 7 1 1", secrets) is None


def test_plain_text_hides_nothing_in_characters_that_print_as_nothing():
    blank = "\u034f\u115f\u1160\u17b4\u180b\u2800\u3164\ufe00\ufe0f\uffa0\U000e0100\U000e01ef"
    assert plain_text(blank.encode()) == blank.encode("unicode_escape").decode()


def test_plain_text_holds_no_control_or_format_character():
    chance = random.Random(1)
    everything = "".join(map(chr, range(0x3100))) + "\ufeff\U000e0041"
    for data in (everything.encode(), *(chance.randbytes(200) for _ in range(200))):
        kinds = {unicodedata.category(each) for each in plain_text(data) if each not in "\n\t"}
        assert kinds.isdisjoint({"Cc", "Cf", "Cs", "Zl", "Zp"})
    assert plain_text("a,b\r\n1\xa0€\t日本\n".encode()) == "a,b\n1\xa0€\t日本\n"
