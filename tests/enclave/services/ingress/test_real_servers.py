"""FastAPI on uvicorn and an MCP server, unmodified, with the clients that people use."""

import json

import aiohttp
import pytest

from tests.enclave.services.ingress.conftest import outside_vms
from tests.enclave.services.ingress.estate import NAME, listening

pytestmark = pytest.mark.slow

API = """
    import asyncio, sys, enclave_agent, uvicorn
    from fastapi import FastAPI, Request, WebSocket
    from fastapi.responses import StreamingResponse

    app, more = FastAPI(), asyncio.Event()

    @app.get("/who")
    def who(request: Request):
        try:
            return [enclave_agent.caller(request.client).name, *request.client]
        except enclave_agent.Refused as refusal:
            return [refusal.code]

    @app.get("/events")
    async def events():
        async def each():
            yield "first\\n"
            await more.wait()
            yield "second\\n"
        return StreamingResponse(each())

    @app.websocket("/socket")
    async def talk(socket: WebSocket):
        await socket.accept()
        more.set()
        name = enclave_agent.caller(socket.client).name
        await socket.send_text(name + await socket.receive_text())
        await socket.close()

    uvicorn.run(app, host=sys.argv[1], port=8000, forwarded_allow_ips=(sys.argv[2:] or [None])[0])
"""
MCP = """
    import sys, enclave_agent
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("triage")

    @server.tool()
    def whoami(context: Context) -> str:
        return enclave_agent.caller(context.request_context.request.client).name

    server.run("streamable-http", host=sys.argv[1], port=8000)
"""
MCP_CLIENT = f"""
    import asyncio
    from mcp import Client

    async def main():
        async with Client("https://{NAME}/mcp") as client:
            print((await client.call_tool("whoami", {{}})).content[0].text)

    asyncio.run(main())
"""
PACKAGES = {"requirements.txt": "fastapi\nuvicorn\nwebsockets\nmcp\n"}
PATIENT = {"renew": "10s", "lifetime": "2m"}


def build(estate, backend):
    listen = listening(["client:ops", "client:guest", "agent:intake"], names=[NAME, "localhost"])
    return estate.build(backend=backend, grant=PATIENT, listen=listen, files_in_folder=PACKAGES)


@pytest.fixture(scope="module")
def on_sim(estate):
    return build(estate, "sim")


def session(estate, server, client):
    connector = aiohttp.TCPConnector(ssl=estate.context(client))
    return aiohttp.ClientSession(f"https://localhost:{server.address[1]}", connector=connector)


async def who(web, forwarded=None):
    headers = {"X-Forwarded-For": forwarded} if forwarded else {}
    return await (await web.get("/who", headers=headers)).json()


@outside_vms
async def test_fastapi_streams_talks_and_cannot_be_told_another_caller(estate, backend):
    with estate.serving(build(estate, backend), API, "0.0.0.0") as server:
        async with session(estate, server, "ops") as ops, session(estate, server, "guest") as guest:
            name, host, port = await who(ops)
            assert name == "client:ops"
            assert (await who(guest, f"{host}:{port}"))[0] == "client:guest"

            moved = await ops.get("/who/")  # which FastAPI redirects to http://
            assert (moved.url.scheme, (await moved.json())[0]) == ("https", "client:ops")

            events = await ops.get("/events")
            assert await events.content.readline() == b"first\n"
            async with guest.ws_connect("/socket") as socket:
                await socket.send_str(" says hello")
                assert await socket.receive_str() == "client:guest says hello"
            assert await events.content.read() == b"second\n"


async def test_a_server_that_believes_every_header_gets_no_name_from_a_guess(estate, on_sim):
    with estate.serving(on_sim, API, "localhost", "*") as server:
        async with session(estate, server, "ops") as ops, session(estate, server, "guest") as guest:
            _, _, port = await who(ops)
            assert await who(guest, f"127.0.0.1:{port}") == ["unknown-caller"]


async def test_an_mcp_server_on_loopback_serves_a_client(estate, on_sim):
    version = "2025-06-18"
    hello = {
        "protocolVersion": version,
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    headers = {"Accept": "application/json, text/event-stream"}
    with estate.serving(on_sim, MCP, "127.0.0.1") as server:
        async with session(estate, server, "ops") as ops:

            async def post(method, **more):
                body = {"jsonrpc": "2.0", "method": method, **more}
                return await ops.post("/mcp", json=body, headers=headers)

            opened = await post("initialize", id=1, params=hello)
            headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
            await post("notifications/initialized")
            called = await post("tools/call", id=2, params={"name": "whoami", "arguments": {}})
            reply = json.loads((await called.text()).partition("data:")[2])
    assert reply["result"]["content"][0]["text"] == "client:ops"


def test_an_agents_mcp_client_calls_another_agents_server(estate, on_sim):
    rule = {"host": NAME, "agent": "triage"}
    intake = estate.build("intake", grant=PATIENT, network=[rule], files_in_folder=PACKAGES)
    with estate.serving(on_sim, MCP, "0.0.0.0") as server:
        rerouted = ["{}:443:{}:{}".format(NAME, *server.address)]
        caller = estate.start(intake, MCP_CLIENT, connect_to=rerouted)
        assert caller.future.result(120).stderr == b""
    assert caller.output == b"agent:intake\n"
