import random

import pytest

from attest.errors import Refused
from enclave.services.gateway.tls import MAX_HELLO, OpeningCheck
from tests.enclave.services.gateway.support import hello, openssl_hello, record, server_name, vector

HOST = "api.example.com"
GOOD, OTHER = server_name(HOST.encode()), server_name(b"other.example.com")
SSL_REQUEST, GSS_REQUEST = bytes.fromhex("0000000804d2162f"), bytes.fromhex("0000000804d21630")
GREASE_ECH = b"\xfe\x0d" + vector(2, b"\0\0\1\0\1\7" + vector(2, bytes(32)) + vector(2, bytes(144)))


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def judge(chunks, host=HOST):
    """What reached the server, and the refusal if there was one."""
    check, passed = OpeningCheck(host), b""
    try:
        for chunk in chunks:
            passed += chunk if check.done else check.feed(chunk)
    except Refused as refusal:
        return passed, refusal.cause
    return passed, None


@pytest.mark.parametrize("segment", [1, 2, 7, 4096])
@pytest.mark.parametrize("fragment", [1, 3, 50, 4096])
def test_a_hello_is_judged_whole_however_it_is_split(segment, fragment):
    def stream(name):
        return b"".join(map(record, pieces(openssl_hello(name)[5:], fragment)))

    good = stream(HOST)
    assert judge(pieces(good, segment)) == (good, None)
    passed, cause = judge(pieces(stream("other.example.com"), segment))
    assert (passed, cause) == (b"", "the TLS handshake asks for another server, other.example.com")


@pytest.mark.parametrize(
    "stream",
    [
        record(hello(server_name(b"API.Example.COM."))),
        record(hello(GREASE_ECH, GOOD)),
        record(hello(GOOD)) + record(b"\1", 20) + record(b"early data", 23),
        b"GET / HTTP/1.1\r\n",
        b"\0",
        b"\0\0\0\x08\x04\0",
        b"\x16\0\0\0\3select 1",  # a little-endian length of 22
        b"\x17\x80",
        b"\x16\x80\0\0\3select 1",
    ],
)
def test_these_pass_unchanged_and_at_once(stream):
    assert judge([stream]) == (stream, None)
    assert judge(pieces(stream, 1)) == (stream, None)


@pytest.mark.parametrize(
    ("stream", "why"),
    [
        (openssl_hello(None), "gives no server name"),
        (record(hello(GREASE_ECH)), "gives no server name"),
        (record(hello(GREASE_ECH, OTHER)), "another server"),
        (record(hello(server_name(HOST.encode() + b"\0.evil.example"))), r"com\x00.evil"),
        (record(hello(server_name(b"\x1b[2J"))), r"\x1b[2J"),
        (record(hello(GOOD, OTHER)), "more than one server name"),
        (record(hello(server_name(HOST.encode(), b"other.example.com"))), "do not add up"),
        (record(hello(GOOD) + hello(OTHER)), "do not add up"),
        (record(hello(GOOD[:-1])), "do not add up"),
        (record(b"\2" + hello(GOOD)[1:]), "does not start with a ClientHello"),
        (record(b"\1\x5a", 21) + record(hello(OTHER)), "no part of a ClientHello"),
        (record(b"\1\x5a", 21, b"\2\0") + record(hello(OTHER)), "no part of a ClientHello"),
        (record(b"") + record(hello(OTHER)), "no part of a ClientHello"),
        (record(hello(OTHER), version=b"\0\0"), "no part of a ClientHello"),
        (record(b"\1\xff\xff\xff") + record(bytes(16384)) * 2, f"longer than {MAX_HELLO:,}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_these_are_refused_with_nothing_passed_on(stream, why):
    passed, cause = judge([stream])
    assert passed == b""
    assert why in cause
    assert cause.isprintable()


def test_no_record_version_hides_a_hello():
    for major in range(256):
        version = bytes([major, 0xFD])
        for skipped in (b"", record(b"\1\x5a", 21, version), record(b"\1", 20, version)):
            passed, cause = judge(pieces(skipped + record(hello(OTHER), version=version), 3))
            assert (passed, bool(cause)) == (b"", True), major


def test_a_stream_that_ends_within_its_hello_is_refused():
    passed, cause = judge([record(hello(OTHER))[:-1], b""])
    assert passed == b""
    assert "ends early" in cause


def test_an_address_rule_takes_no_name_but_its_own():
    assert judge([openssl_hello(None)], "192.0.2.7")[1] is None
    assert judge([record(hello(server_name(b"192.0.2.7")))], "192.0.2.7")[1] is None
    assert "another server" in judge([openssl_hello(HOST)], "192.0.2.7")[1]


@pytest.mark.parametrize("preamble", [SSL_REQUEST, GSS_REQUEST + SSL_REQUEST])
@pytest.mark.parametrize("segment", [1, 3, 8, 4096])
def test_tls_after_postgresqls_request_is_checked_too(preamble, segment):
    good, bad = preamble + record(hello(GOOD)), preamble + record(hello(OTHER))
    assert judge(pieces(preamble, segment)) == (preamble, None)
    assert judge(pieces(good, segment)) == (good, None)
    passed, cause = judge(pieces(bad, segment))
    assert preamble.startswith(passed)
    assert "another server" in cause


def test_a_damaged_hello_passes_only_if_it_still_names_the_host():
    generator, original, verdicts = random.Random(1), openssl_hello(HOST), set()
    for _ in range(3000):
        stream = bytearray(original)
        for _ in range(generator.randint(1, 4)):
            stream[generator.randrange(2, len(stream))] = generator.randrange(256)
        passed, cause = judge([*pieces(bytes(stream), generator.randint(20, 600)), b""])
        verdicts.add(cause is None)
        assert passed == (b"" if cause else stream)
        assert cause or HOST.encode() in stream.lower()
    assert verdicts == {True, False}
