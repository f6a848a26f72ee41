"""An MCP server for the warehouse's stock, on stdio."""

import csv
import json
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("stock", log_level="WARNING")


@server.tool()
def check_stock(sku: str, quantity: int) -> str:
    """Say whether that many of an article are in stock, and what they weigh together."""
    with Path(__file__).with_name("stock.csv").open(encoding="utf-8", newline="") as file:
        article = next((row for row in csv.DictReader(file) if row["sku"] == sku), None)
    if article is None:
        return json.dumps({"error": "no such article"})
    kilograms = quantity * int(article["grams"]) / 1000
    return json.dumps({"available": quantity <= int(article["in_stock"]), "kilograms": kilograms})


if __name__ == "__main__":
    server.run()
