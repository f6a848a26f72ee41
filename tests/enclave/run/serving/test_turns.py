"""A drain tells a finished reply from one under way, and changes nothing but a reply's head."""

import math
import random

import h11
import pytest

from enclave.guest.service.turns import IDLE_SECONDS, STREAM_SECONDS, Turns

GET, POST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", b"POST / HTTP/1.1\r\nHost: a\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Connection: keep-alive\r\nContent-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
EVENTS = OK + b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
UPGRADE = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\n\r\n"


def after(request, *replies, draining=False):
    turns = Turns()
    turns.is_draining = draining
    if request:
        turns.from_caller(request)
    return turns, b"".join(map(turns.to_caller, replies))


@pytest.mark.parametrize(
    ("request_", "replies", "patience"),
    [
        (b"", [], IDLE_SECONDS),
        (GET, [], math.inf),
        (GET, [WHOLE], IDLE_SECONDS),
        (GET, [WHOLE[:-1]], math.inf),
        (GET, [WHOLE[:-2], b"h", b"i"], IDLE_SECONDS),
        (b"HEAD / HTTP/1.1\r\n\r\n", [WHOLE[:-2]], IDLE_SECONDS),
        (POST, [b"HTTP/1.1 204 No Content\r\n\r\n"], IDLE_SECONDS),
        (POST, [b"HTTP/1.1 100 Continue\r\n\r\n"], math.inf),
        (POST, [b"HTTP/1.1 100 Continue\r\n\r\n", WHOLE], IDLE_SECONDS),
        (POST, [CHUNKED, b"2\r\nhi\r\n"], math.inf),
        (POST, [CHUNKED, b"2\r\nhi\r\n0\r", b"\n\r\n"], IDLE_SECONDS),
        (POST, [EVENTS, b"b\r\ndata: 0\r\n\r\n\r\n"], math.inf),
        (GET, [EVENTS], STREAM_SECONDS),
        (GET, [UPGRADE], STREAM_SECONDS),
        (GET, [OK + b"\r\nuntil the end"], math.inf),
        (b"PING\r\n", [b"PONG\r\n"], math.inf),
        (b"", [b"220 hello\r\n"], math.inf),
    ],
)
def test_how_long_a_connection_must_be_silent(request_, replies, patience):
    turns, sent = after(request_, *replies)
    assert (turns.patience(), sent) == (patience, b"".join(replies))


@pytest.mark.parametrize("interim", [b"", b"HTTP/1.1 100 Continue\r\n\r\n"])
def test_a_draining_reply_makes_a_real_client_hang_up(interim):
    client = h11.Connection(h11.CLIENT)
    request = client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    client.send(h11.EndOfMessage())
    turns, sent = after(request, interim + WHOLE, draining=True)
    client.receive_data(sent)
    *_, body, _ = (client.next_event() for _ in range(4 if interim else 3))
    assert (bytes(body.data), client.our_state) == (b"hi", h11.MUST_CLOSE)
    assert (b"keep-alive" in sent, turns.patience()) == (False, IDLE_SECONDS)


@pytest.mark.parametrize(
    ("request_", "reply"),
    [(GET, UPGRADE), (POST, CHUNKED), (GET, OK + b"Content-Length: 999\r\n\r\n"), (b"\0", b"\0")],
)
def test_what_only_looks_like_a_reply_passes_unchanged(request_, reply):
    turns, _ = after(request_, reply)
    turns.is_draining = True
    assert turns.to_caller(WHOLE) == WHOLE
    turns.from_caller(GET)  # as a tunnel or an echo could carry it
    assert turns.to_caller(WHOLE) == WHOLE


def test_any_bytes_pass_unchanged_until_a_drain():
    chance = random.Random(6)
    parts = [GET, POST, WHOLE, CHUNKED, UPGRADE, b"HTTP/1.1 100 x\r\n\r\n", b"\r\n", b"0", b"\xff"]
    for _ in range(300):
        turns = Turns()
        for _ in range(8):
            data = b"".join(chance.choices(parts, k=2))[chance.choice([0, 0, 5]) :] or b"x"
            assert chance.choice([turns.from_caller, turns.to_caller])(data) == data
            assert turns.patience() > 0
