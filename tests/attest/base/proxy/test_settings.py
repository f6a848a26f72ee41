"""The proxy's URL and exceptions, as people type them."""

import random

import pytest

from attest.base.net.proxy import Proxy, first_not_public
from attest.errors import BadInput


@pytest.mark.parametrize(
    ("typed", "host", "port"),
    [
        ("http://proxy.corp:3128", "proxy.corp", 3128),
        (" HTTP://Proxy.Corp.:3128/\r\n", "proxy.corp", 3128),
        ("proxy.corp:3128", "proxy.corp", 3128),
        ("http://proxy.corp", "proxy.corp", 80),
        ("http://[2001:DB8::1]:8080", "2001:db8::1", 8080),
    ],
)
def test_spellings(typed, host, port):
    assert Proxy.choose(typed) == Proxy(host, port)


@pytest.mark.parametrize("userinfo", ["CORP%5Cada:p%40ss:w", "CORP\\ada:p@ss:w"])
def test_credentials_are_sent_as_basic_and_never_shown(userinfo):
    proxy = Proxy.choose(f"http://{userinfo}@proxy.corp:3128")
    assert proxy.connect_request("2001:db8::1", 443) == (
        b"CONNECT [2001:db8::1]:443 HTTP/1.1\r\nHost: [2001:db8::1]:443\r\n"
        b"Proxy-Authorization: Basic Q09SUFxhZGE6cEBzczp3\r\n\r\n"
    )
    assert "ada" not in f"{proxy} {proxy!r} {proxy.name} {proxy.refusal(407)}"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("https://ada:hunter2@proxy.corp", "must begin with http://"),
        ("socks5://ada:hunter2@proxy.corp:1080", "must begin with http://"),
        ("http://ada:hunter2/x@proxy.corp", "no usable host"),
        ("http://ada:hunter2@proxy.corp:99999", "no usable host"),
        ("http://ada:hunter2@proxy.corp/proxy.pac", "more than a host"),
        ("http://hunter2@proxy.corp", "no password"),
        ("http://ada:hunter2@" + "a" * 3000, "longer than"),
    ],
)
def test_an_unusable_url_is_not_quoted(typed, cause):
    with pytest.raises(BadInput, match=cause) as failure:
        Proxy.choose(typed)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("exceptions", "direct", "carried"),
    [
        ("", "localhost a.localhost 127.0.0.1 127.9.9.9 ::1 0.0.0.0", "a.example 10.0.0.1"),
        ("Corp.Example", "corp.example a.b.corp.example", "notcorp.example corp.example.net"),
        (".corp.example, *.lab.example", "corp.example x.lab.example", "example"),
        ("10.0.0.0/8;192.0.2.7 [fd00::1]", "10.1.2.3 192.0.2.7 fd00::1", "11.0.0.1 fd00::2 x.10"),
        ("*", "a.example 192.0.2.7", ""),
    ],
)
def test_exceptions(exceptions, direct, carried):
    proxy = Proxy.choose("proxy.corp:3128", [exceptions])
    hosts = [*direct.split(), *carried.split()]
    assert [host for host in hosts if proxy.carries(host)] == carried.split()


def test_an_exception_with_a_port_says_what_to_write():
    with pytest.raises(BadInput, match="with no port"):
        Proxy.choose("proxy.corp:3128", ["corp.example:443"])


def test_the_environment_is_the_default(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://other.corp:1")
    assert Proxy.choose() is None
    proxy = Proxy.choose("http://ada:p%40@[::1]:3128", ["corp.example", "10.0.0.0/8,*"])
    for name, value in zip(("ENCLAVE_PROXY", "ENCLAVE_NO_PROXY"), proxy.as_typed(), strict=True):
        monkeypatch.setenv(name, value)
    assert Proxy.choose() == proxy
    assert Proxy.choose("") is None
    assert Proxy.choose(None, [""]).carries("corp.example")


def test_one_private_answer_is_enough():
    assert first_not_public(["93.184.216.34", "169.254.169.254"]) == "169.254.169.254"
    assert first_not_public(["93.184.216.34"]) is None


def test_any_text_is_a_proxy_or_a_clear_error():
    dice = random.Random(8)
    pieces = ["http://", *"a:@/[]%.*,0 \r\n\0é\udc80", "::1", "3128", "%0d%0a", "10.0.0.0/8"]
    usable = 0
    for _ in range(3000):
        url, exceptions = ("".join(dice.choices(pieces, k=dice.randint(1, 7))) for _ in "12")
        for given in ((url, ()), (f"a:{url}@a", ()), ("a", [exceptions])):
            try:
                proxy = Proxy.choose(*given)
            except BadInput:
                continue
            if proxy:
                usable += 1
                assert proxy.connect_request("a", 1).count(b"\n") == 3 + bool(proxy.userinfo)
                assert "\0" not in "".join(proxy.as_typed())
    assert usable > 100
