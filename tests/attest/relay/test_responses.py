"""What comes back, less the key."""

import base64
import gzip
import json
import random
from urllib.parse import quote

import aiohttp
import pytest
from aiohttp import web

from attest.errors import Refused
from attest.relay.scrubbing import Scrubber
from tests.attest.relay.support import KEY

MASK = "*" * len(KEY)


def scrubbed(key, *chunks):
    scrubber = Scrubber({key: ""})
    return b"".join(map(scrubber.feed, chunks)) + scrubber.feed(b"", last=True)


def test_no_way_of_cutting_a_body_lets_the_key_through():
    chance = random.Random(6)
    for key in (KEY, "ab" * 6, 'a"b"\\{c}defg'):
        pieces = [key.encode(), key[:-1].encode(), key[1:].encode(), b"\n", b"x", b"\xff "]
        for _ in range(500):
            body = b"".join(chance.choices(pieces, k=6))
            cuts = sorted(chance.choices(range(len(body) + 1), k=chance.randrange(12)))
            chunks = [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            assert scrubbed(key, *chunks) == body.replace(key.encode(), b"*" * len(key))


def test_the_usual_encodings_are_scrubbed_too():
    for text in (json.dumps(KEY).replace("/", "\\/"), quote(KEY), quote(KEY, "")):
        assert set(scrubbed(KEY, *(bytes([each]) for each in text.encode()))) <= set(b'*"')
    for before in (b"", b"a", b"Bearer ", b"ab"):
        left = scrubbed(KEY, base64.b64encode(before + KEY.encode() + b"after"))
        assert left.count(b"*") >= len(KEY) * 4 // 3 - 1


@pytest.mark.parametrize(
    "escape",
    [
        "\\u{:04X}",
        "\\\\u{:04x}",
        "\\x{:02x}",
        "%{:02x}",
        "%25{:02X}",
        "&#{};",
        "&#x{:X};",
        "\\\\\\{:c}",
    ],
)
def test_so_is_any_mix_of_escapes_in_either_case(escape):
    """Encoders differ in which marks they escape: .NET's JSON takes `+`, and Gson's takes `=`."""
    key = f"{KEY}&="
    for marks in ("+", "=", "/+=&", "-/+=&"):
        text = "".join(escape.format(ord(each)) if each in marks else each for each in key)
        for echo in (text, text.upper(), text.replace("2&", "2&amp;") if marks in "+=" else text):
            expected = b"<" + b"*" * len(echo) + b">"
            assert scrubbed(key, f"<{echo}>".encode()) == expected
            assert scrubbed(key, *(each.encode() for each in f"<{echo}>")) == expected


def test_only_a_charset_that_spells_ascii_as_ascii_passes():
    for charset in ("UTF-8", '"utf8"', "us-ascii", "ISO-8859-15", "windows-1252", "Shift_JIS"):
        headers = [("Content-Type", f"text/plain; charset={charset}; x=1")]
        assert Scrubber({KEY: ""}).headers(200, headers) == headers
    for charset in ("utf-16le", "unicode", "cp500", "'utf-32'", "utf-8; charset=csUnicode"):
        with pytest.raises(Refused, match="cannot be checked"):
            Scrubber({KEY: ""}).headers(200, [("Content-Type", f"text/plain; charset={charset}")])


def test_only_an_unfinished_word_is_held_back():
    for chunk in (b"data: sk-real\n\n", b'{"a": "sk-real"}', b"word "):
        assert Scrubber({KEY: ""}).feed(chunk) == chunk
    assert Scrubber({KEY: ""}).feed(b"two words") == b"two "
    assert len(Scrubber({KEY: ""}).feed(b"x" * 1000)) > 1000 - 10 * len(KEY)


def test_what_is_held_back_does_not_confirm_a_guess():
    for length in range(1, len(KEY)):
        right, wrong = f"> {KEY[:length]}", f"> {KEY[: length - 1]}Z"
        assert Scrubber({KEY: ""}).feed(right.encode()) == Scrubber({KEY: ""}).feed(wrong.encode())


async def test_an_echo_is_scrubbed_from_status_headers_and_body(stage):
    async def echo(request):
        given = request.headers["Authorization"]
        headers = {"X-Echo": given, "Set-Cookie": "session=1", "X-Request-Id": "7"}
        return web.Response(status=401, reason=given, headers=headers, text=f"Bad key: {given}")

    stage.upstream.reply = echo
    async with stage.request() as response:
        assert (response.status, response.reason) == (401, "Unauthorized")
        assert await response.text() == f"Bad key: Bearer {MASK}"
    assert (response.headers["X-Echo"], response.headers["X-Request-Id"]) == (f"Bearer {MASK}", "7")
    assert "Set-Cookie" not in response.headers
    assert await stage.outcome() == 401
    assert "Cookie" not in stage.upstream.seen[1].headers


def test_a_header_named_after_the_key_is_dropped():
    assert Scrubber({"sk-AbC": ""}).headers(200, [("X-Sk-Abc", "1"), ("X-Other", "2")]) == [
        ("X-Other", "2")
    ]


async def test_each_chunk_arrives_before_the_next_is_sent_and_a_split_key_does_not(stage):
    stage.upstream.reply = stage.upstream.stream
    async with stage.request() as response:
        for sent, expected in [
            ("data: 1\n\n", "data: 1\n\n"),
            (f"data: {KEY[:9]}", "data: "),
            (f"{KEY[9:]}\n\nend", f"{MASK}\n\n"),
        ]:
            stage.upstream.chunks.put_nowait(sent.encode())
            assert await response.content.readexactly(len(expected)) == expected.encode()
        stage.upstream.chunks.put_nowait(None)
        assert await response.content.read() == b"end"


async def test_a_redirect_is_passed_on_and_never_followed(stage):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": f"https://other.test/?k={KEY}"})

    stage.upstream.reply = redirect
    async with stage.request() as response:
        assert response.status == 307
        assert response.headers["Location"] == f"https://other.test/?k={MASK}"
    assert len(stage.upstream.seen) == 1


async def test_a_response_that_could_hide_the_key_is_withheld(stage):
    body = gzip.compress(KEY.encode())
    length = f"Content-Length: {len(body)}"
    for head in (
        f"200 OK\r\nContent-Encoding: gzip\r\n{length}",
        f"200 OK\r\nContent-Encoding: identity\r\nContent-Encoding: br\r\n{length}",
        "200 OK\r\nTransfer-Encoding: gzip",
        f"200 OK\r\nContent-Type: text/plain; charset=UTF-16\r\n{length}",
        f"206 Partial Content\r\nContent-Range: bytes 0-9/99\r\n{length}",
        "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket",
    ):
        stage.upstream.reply_with(f"HTTP/1.1 {head}\r\n\r\n".encode() + body)
        assert await stage.outcome() == "unscrubbable-response", head


async def test_a_garbled_response_is_quoted_nowhere(stage, caplog):
    stage.upstream.reply_with(f"{KEY} 200 OK\r\n\r\n".encode())
    assert await stage.outcome() == "upstream-failed"
    assert KEY[:12] not in stage.last + caplog.text + str(await stage.ended())


async def test_a_response_that_breaks_off_cannot_pass_for_whole(stage):
    stage.upstream.reply = stage.upstream.stream
    async with stage.request() as response:
        stage.upstream.chunks.put_nowait(f"ok {KEY[:-1]}".encode())
        assert await response.content.readany() == b"ok "
        stage.upstream.seen[0].transport.abort()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.content.readany()
    [record] = await stage.ended()
    assert record["refusal"]["code"] == "upstream-failed"


async def test_responses_with_no_body_keep_the_connection(stage):
    async def reply(request):
        if request.method == "HEAD":
            return web.Response(headers={"Content-Length": "99999"})
        return web.Response(status=204)

    await stage.allow(max_bytes=10)
    stage.upstream.reply = reply
    async with stage.request("HEAD", "/v1/files/a") as response:
        assert (response.status, response.content_length) == (200, 99999)
    assert await stage.outcome("DELETE", "/v1/files/a") == 204
    assert stage.upstream.seen[0].protocol is stage.upstream.seen[1].protocol


async def test_the_upstream_is_let_go_when_the_agent_hangs_up(stage):
    stage.upstream.reply = stage.upstream.stream
    async with stage.request() as response:
        response.close()
    await stage.upstream.hung_up.wait()
    [record] = await stage.ended()
    assert record["refusal"]["code"] == "hung-up"
