"""A support desk: the front desk hands a customer to the refunds agent, which has the tools."""

import asyncio
import json
import os
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool
from openai.types.responses import ResponseTextDeltaEvent

ORDERS = Path(__file__).parent / "data" / "orders.json"
MODEL = os.environ.get("MODEL", "gpt-5.4-mini")
RESTOCKING_FEE = 0.1


@function_tool
def look_up_order(order: str) -> str:
    """Get an order's item, unit price and quantity, and whether the parcel was opened."""
    orders = json.loads(ORDERS.read_text(encoding="utf-8"))
    return json.dumps(orders.get(order, {"error": "no such order"}))


@function_tool
def quote_refund(unit_price: float, quantity: int, opened: bool) -> str:
    """Work out the refund for returned goods, less any restocking fee."""
    share = 1 - RESTOCKING_FEE if opened else 1
    return f"Refund: {unit_price * quantity * share:.2f} EUR"


refunds = Agent(
    name="refunds",
    handoff_description="Handles returns and refunds.",
    instructions="Look up the order, quote its refund, and tell the customer in two sentences.",
    tools=[look_up_order, quote_refund],
    model=MODEL,
)
front_desk = Agent(
    name="front_desk",
    instructions="Answer general questions briefly. Hand returns and refunds over.",
    handoffs=[refunds],
    model=MODEL,
)


async def main(message):
    result = Runner.run_streamed(front_desk, message)
    async for event in result.stream_events():
        if event.type == "raw_response_event" and isinstance(event.data, ResponseTextDeltaEvent):
            print(event.data.delta, end="", flush=True)
    print(f"\nAnswered by {result.last_agent.name}.")


if __name__ == "__main__":
    asyncio.run(main("\n".join(sys.argv[1:])))
