"""A server that sees no TLS redirects to http://, which no caller may follow."""

import pytest

from enclave.guest.service.redirects import SecureRedirects

REQUEST = b"POST /a/ HTTP/1.1\r\nX-Host: other\r\nhost: Triage.example:8443\r\n\r\n"
OWN = b"http://triage.example:8443"


def reply(location, status=b"307 Temporary Redirect"):
    return b"HTTP/1.1 %b\r\ncontent-length: 0\r\nLocation: %b\r\n\r\n" % (status, location)


def passed(*replies, request=REQUEST):
    turns = SecureRedirects()
    for each in replies:
        assert turns.from_caller(request) == request
        last, request = turns.to_caller(each), b"the rest of a body, which the host delayed"
    return last


@pytest.mark.parametrize(
    "sent",
    [
        reply(OWN),
        reply(OWN + b"/a?next=" + OWN),
        reply(OWN + b"/items/1", b"201 Created"),
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply(OWN + b"/a"),
    ],
)
def test_a_redirect_to_the_service_itself_stays_on_tls(sent):
    assert passed(sent) == passed(sent, sent) == sent.replace(b": http:", b":https:")


@pytest.mark.parametrize(
    "sent",
    [
        reply(b"http://localhost:3000/callback"),
        reply(OWN + b"0/a"),
        reply(b"/a"),
        b"HTTP/1.1 302 Found\r\n\r\nLocation: %b\r\n" % OWN,
        b"HTTP/1.1 200 OK\r\n\r\n" + reply(OWN),
    ],
)
def test_other_locations_and_bodies_are_unchanged(sent):
    assert passed(sent) == sent


def test_another_protocol_is_unchanged():
    assert passed(reply(OWN), request=b"TUNNEL\r\n" + REQUEST) == reply(OWN)
    assert passed(b"HTTP/1.1 101 Switching Protocols\r\n\r\n", reply(OWN)) == reply(OWN)
