"""WebSockets, under the same rules, budgets, revocation and scrubbing as any other call."""

import asyncio

import aiohttp
import pytest
from aiohttp import WSCloseCode, WSMsgType, web

from attest.relay.upstream import MAX_MESSAGE
from tests.attest.relay.support import HOST, KEY

PATH = "/v1/files/live"
OPENING = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}
SOCKETS = (f"WEBSOCKET {PATH}",)


@pytest.fixture
async def closed(stage):
    """The upstream echoes, with the key for "key". This gets the code with which it was closed."""
    closed = asyncio.Queue()

    async def echo(request):
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
        await socket.prepare(request)
        try:
            async for message in socket:
                if message.data == "bye":
                    await socket.close(code=4000, message=KEY.encode())
                elif message.type is WSMsgType.TEXT:
                    await socket.send_str(message.data.replace("key", KEY))
                else:
                    await socket.send_bytes(message.data.replace(b"key", KEY.encode()))
        finally:
            closed.put_nowait(socket.close_code)
        return socket

    stage.upstream.reply = echo
    await stage.allow(allow=SOCKETS)
    return closed


def connect(stage, **options):
    url, token = f"https://127.0.0.1:{stage.address[1]}{PATH}", f"Bearer {stage.token}"
    headers = {"Host": HOST, "Authorization": token}
    return stage.client.ws_connect(url, headers=headers, server_hostname=HOST, **options)


async def ending(socket):
    message = await socket.receive()
    return message.data, message.extra


async def test_messages_pass_both_ways_without_the_key(stage, closed):
    mask = "*" * len(KEY)
    async with connect(stage, protocols=["other", "realtime"], compress=15) as socket:
        assert (socket.protocol, socket.compress) == ("realtime", 0)
        await socket.send_str("é key")
        assert await socket.receive_str() == f"é {mask}"
        await socket.send_bytes(b"\xffkey")
        assert await socket.receive_bytes() == b"\xff" + mask.encode()
        await socket.send_str("bye")
        assert await ending(socket) == (4000, mask)
    [seen], [record] = stage.upstream.seen, await stage.ended()
    assert seen.headers["Authorization"] == f"Bearer {KEY}"
    assert "Sec-WebSocket-Extensions" not in seen.headers
    counts = [record["details"][name] for name in ("status", "sent", "received")]
    assert (counts, record.get("refusal")) == ([101, 13, 4 + 2 * len(KEY)], None)
    assert (await stage.spent())[0] == 4


async def test_only_its_own_pattern_opens_a_websocket_and_that_allows_no_other_call(stage, closed):
    assert await stage.outcome("GET", PATH) == "call-not-allowed"
    await stage.allow(allow=("GET /v1/**", "* /**", f"GET {PATH}"))
    headers = OPENING | {"X-Api-Key": stage.token}
    assert await stage.outcome("GET", PATH, headers=headers) == "call-not-allowed"
    assert f'add \\"WEBSOCKET {PATH}\\"' in stage.last
    assert stage.upstream.seen == []


async def test_each_message_of_the_agents_costs_a_request(stage, closed):
    await stage.allow(allow=SOCKETS, max_requests=3)
    async with connect(stage) as socket:
        for word in ("one", "two"):
            await socket.send_str(word)
            assert await socket.receive_str() == word
        await socket.send_str("three")
        assert (await ending(socket))[1] == "enclave-runner relay: budget-spent"
    await closed.get()
    assert (await stage.ended())[0]["details"]["sent"] == len("onetwo")
    assert (await stage.spent())[0] == 3


async def test_the_agents_close_reaches_the_upstream(stage, closed):
    await stage.allow(allow=SOCKETS, max_requests=1)
    async with connect(stage) as socket:
        await socket.close(code=4001)
    assert await closed.get() == 4001
    with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
        await connect(stage)


async def test_a_spent_budget_closes_both_sides(stage, closed):
    await stage.allow(allow=SOCKETS, max_bytes=250)
    async with connect(stage) as socket:
        await socket.send_bytes(bytes(100))
        assert await socket.receive_bytes() == bytes(100)
        await socket.send_bytes(bytes(100))
        told = "enclave-runner relay: budget-spent"
        assert await ending(socket) == (WSCloseCode.POLICY_VIOLATION, told)
    await closed.get()
    assert (await stage.ended())[0]["details"]["sent"] == 100


async def test_a_withdrawn_rule_closes_an_idle_socket(stage, closed):
    async with connect(stage) as socket:
        await stage.allow(allow=())
        assert (await ending(socket))[1] == "enclave-runner relay: call-not-allowed"
    await closed.get()


async def test_a_message_has_a_limit(stage, closed):
    async with connect(stage) as socket:
        await socket.send_bytes(bytes(MAX_MESSAGE + 1))
        [record] = await stage.ended()
    assert (record["refusal"]["code"], record["details"]["sent"]) == ("body-too-large", 0)


async def test_an_upstream_that_declines_is_heard_and_not_followed(stage):
    async def elsewhere(_):
        return web.Response(status=307, text=f"Not {KEY}", headers={"Location": "/v1/admin"})

    stage.upstream.reply = elsewhere
    await stage.allow(allow=SOCKETS)
    headers = OPENING | {"X-Api-Key": stage.token}
    assert await stage.outcome("GET", PATH, headers=headers) == 307
    assert (stage.last, len(stage.upstream.seen)) == (f"Not {'*' * len(KEY)}", 1)
    for other in ({"Upgrade": "h2c"}, {"Sec-WebSocket-Key": "x"}, {"Connection": "Upgrade, X-A"}):
        assert await stage.outcome("GET", PATH, headers=headers | other) in (
            "ambiguous-request",
            "other-credential",
        )
    theirs = {"Sec-WebSocket-Protocol": "realtime, openai-insecure-api-key.theirs"}
    assert await stage.outcome("GET", PATH, headers=headers | theirs) == "other-credential"
    assert len(stage.upstream.seen) == 1
