"""Checks all the invoices at once, and prints each verdict as a line of JSON."""

import asyncio
import csv
from decimal import Decimal
from pathlib import Path

from invoice_check.agent import Ledger, agent


def read_ledger():
    with Path("data/orders.csv").open(encoding="utf-8", newline="") as file:
        return Ledger({row["order"]: Decimal(row["total"]) for row in csv.DictReader(file)})


async def main():
    ledger = read_ledger()
    invoices = [path.read_text("utf-8") for path in sorted(Path("invoices").glob("*.txt"))]
    for result in await asyncio.gather(*(agent.run(text, deps=ledger) for text in invoices)):
        print(result.output.model_dump_json())


asyncio.run(main())
