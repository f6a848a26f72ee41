import asyncio

import httpx2
from common import TOKEN, URL
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client


async def refusal(call):
    try:
        await call
    except MCPError as error:
        return str(error)
    return ""


async def main(mode):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as http,
        Client(streamable_http_client(f"{URL}/mcp", http_client=http), mode=mode) as client,
    ):
        assert len((await client.list_tools()).tools) == 3
        said = await refusal(client.call_tool("erase", {"what": mode}))
        assert "No rule allows the tool erase" in said, said
        assert "no call of a tool" in await refusal(client.read_resource("notes://all"))
        for tool in ("search", "refund"):  # the session goes on
            assert (await client.call_tool(tool, {"what": mode})).content[0].text == "Done."


for mode in ("auto", "legacy"):  # the protocol without sessions, and the one with
    asyncio.run(main(mode))
