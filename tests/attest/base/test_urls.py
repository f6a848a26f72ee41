"""The one URL parser, on chosen addresses and on random ones."""

import random
import traceback

import pytest

from attest.base.net.urls import MAX_URL, parse_url
from attest.errors import BadInput

PASSWORD = "hunter2"
ANYTHING = {"schemes": ("https", "http"), "with_path": True, "with_userinfo": True}
PIECES = [*":/@[]?#%.\\ \t\n\0-*", "://", "https://", "http://", "example.com", "::1", "127.0.0.1"]
PIECES += [
    "443",
    "0",
    "65536",
    "9" * 30,
    "%25",
    "xn--",
    "é",
    "\udcff",
    "\u2100",
    "\uff0f",
    "\u0663",
]


def junk(chance, most):
    return "".join(chance.choices(PIECES, k=chance.randrange(most + 1)))


@pytest.mark.parametrize(
    ("typed", "host", "port", "origin"),
    [
        (" Example.COM. ", "example.com", 443, "https://Example.COM."),
        ("example.com:8443", "example.com", 8443, "https://example.com:8443"),
        ("HTTP://example.com/", "example.com", 80, "http://example.com"),
        ("https://[0::1]:1", "::1", 1, "https://[0::1]:1"),
        ("https://bücher.example", "xn--bcher-kva.example", 443, "https://bücher.example"),
    ],
)
def test_an_address_is_read_as_people_type_it(typed, host, port, origin):
    url = parse_url(typed, "It", schemes=("https", "http"))
    assert (url.host, url.port, url.origin) == (host, port, origin)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *((typed, "no usable host") for typed in ["", "a b", "a:0", "a:65536", "[::1", "0x7f.1"]),
        *((typed, "more than a host") for typed in ["a/b", "me@a", "a?b", "a#b"]),
        ("http://a", "must begin with https://"),
        ("a\nb", "control character"),
        ("a" * (MAX_URL + 1), "longer than 2,048"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_says_what_is_wrong(typed, cause):
    with pytest.raises(BadInput, match=f"The broker's URL .*{cause}"):
        parse_url(typed, "The broker's URL")


def test_only_a_loopback_address_is_loopback():
    hosts = ["127.0.0.9", "[::1]", "[::ffff:127.0.0.1]", "localhost", "192.0.2.1"]
    assert [host for host in hosts if parse_url(host, "It").is_loopback] == hosts[:3]


def test_any_text_is_refused_or_has_an_origin_that_reads_the_same():
    chance, accepted = random.Random(1), 0
    for _ in range(5000):
        try:
            url = parse_url(junk(chance, 6), "It", **ANYTHING)
        except BadInput:
            continue
        accepted += 1
        again = parse_url(url.origin, "It", schemes=ANYTHING["schemes"])
        assert (again.scheme, again.host, again.port) == (url.scheme, url.host, url.port)
        assert 0 < url.port < 65536
    assert accepted > 100


@pytest.mark.parametrize("options", [{}, ANYTHING], ids=["strict", "lenient"])
def test_a_password_is_in_no_error_origin_or_repr(options):
    chance, refused = random.Random(2), 0
    for _ in range(1500):
        scheme = chance.choice(["", "https://", "http://", "ftp://"])
        password = junk(chance, 1) + PASSWORD + junk(chance, 1)
        typed = f"{scheme}me:{password}@{junk(chance, 1)}example.com{junk(chance, 2)}"
        try:
            url = parse_url(typed, "It", **options)
            shown = f"{url!r} {url.origin} {url.host}"
        except BadInput as problem:
            refused += 1
            shown = "".join(traceback.format_exception(problem, limit=0)) + problem.remedy
        assert PASSWORD not in shown, typed
    assert refused > 500
