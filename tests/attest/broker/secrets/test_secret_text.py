"""One rule for a secret's line end, byte-order mark and encoding."""

import codecs
import random

import pytest

from attest.base.secret_text import MAX_SAVED_BYTES, secret_from_saved
from attest.errors import BadInput
from attest.wire.kbs import MAX_SECRET_BYTES

PEM = "-----BEGIN KEY-----\nAAAA\n-----END KEY-----\n"


@pytest.mark.parametrize(
    "line", ["sk-123", " two words\t", "pässwörd", "x" * MAX_SECRET_BYTES], ids=len
)
@pytest.mark.parametrize("end", ["", "\n", "\r\n", "\r", "\n \n"])
def test_one_line_gives_the_same_value_however_it_was_saved(line, end):
    text = line + end
    for saved in (
        text.encode(),
        text.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ):
        assert secret_from_saved(saved, "It") == line.encode()


def test_powershell_can_save_a_password_in_any_script():
    assert secret_from_saved("пароль\r\n".encode("utf-16"), "It") == "пароль".encode()


@pytest.mark.parametrize(
    "saved",
    [
        PEM.encode(),
        PEM.replace("\n", "\r\n").encode("utf-8-sig"),
        b"\0\1\n",
        b"key\0",
        b"\xff\xfe\x80\n",
    ],
)
def test_binary_and_several_lines_stay_as_they_are(saved):
    assert secret_from_saved(saved, "It") == saved


def test_a_random_key_is_never_taken_for_text():
    draw = random.Random(0).randbytes
    for _ in range(2000):
        for key in (draw(15) + b"\n", codecs.BOM_UTF16_LE + draw(14), codecs.BOM_UTF8 + draw(29)):
            assert secret_from_saved(key, "It") == key


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (PEM.encode("utf-16"), "saved as UTF-16"),
        ("sk-123".encode("utf-16-le"), "saved as UTF-16"),
        ("sk-123\n".encode("utf-16-be"), "saved as UTF-16"),
        (codecs.BOM_UTF8 + b"\r\n", "is empty"),
        (b"x" * (MAX_SECRET_BYTES + 1), "larger than 65,536"),
        # A reader stops here, and what follows could be a second line.
        (b"key".ljust(MAX_SAVED_BYTES + 1, b"\n"), "larger than 65,536"),
    ],
    ids=range(6),
)
def test_what_has_no_right_value_is_refused_by_its_cause(saved, cause):
    with pytest.raises(BadInput, match=cause):
        secret_from_saved(saved, "It")


def test_raw_keeps_every_byte():
    for saved in (b"key\n", PEM.encode("utf-16")):
        assert secret_from_saved(saved, "It", raw=True) == saved
