"""Quotes an order, with the tools of the MCP servers that mcp.json lists."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI

MODEL = os.environ.get("MODEL", "gpt-5.4-mini")
INSTRUCTIONS = "Check the stock, price the shipping, and quote the order in two sentences."
MAX_TURNS = 8


async def start_servers(stack):
    """Return the tools as the model is offered them, and each one's client by its name."""
    tools, clients = [], {}
    for server in json.loads(Path("mcp.json").read_text("utf-8"))["mcpServers"].values():
        client = await stack.enter_async_context(Client(StdioServerParameters(**server)))
        for tool in (await client.list_tools()).tools:
            about = {"description": tool.description, "parameters": tool.input_schema}
            tools.append({"type": "function", "function": {"name": tool.name, **about}})
            clients[tool.name] = client
    return tools, clients


async def quote(order):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": order}]
    async with AsyncOpenAI() as model, AsyncExitStack() as stack:
        tools, clients = await start_servers(stack)
        for _ in range(MAX_TURNS):
            said = await model.chat.completions.create(model=MODEL, messages=messages, tools=tools)
            messages.append(reply := said.choices[0].message)
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                name, arguments = call.function.name, json.loads(call.function.arguments)
                result = await clients[name].call_tool(name, arguments)
                text = "\n".join(part.text for part in result.content if part.type == "text")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
    sys.exit(f"The model gave no answer in {MAX_TURNS} turns.")


if __name__ == "__main__":
    print(asyncio.run(quote("\n".join(sys.argv[1:]))))
