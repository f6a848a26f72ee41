// An MCP server for shipping prices, on stdio.

import { readFile } from "node:fs/promises";
import { McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import * as z from "zod";

const rates = JSON.parse(await readFile(new URL("rates.json", import.meta.url), "utf8"));

serveStdio(() => {
  const server = new McpServer({ name: "shipping", version: "0.1.0" });
  server.registerTool(
    "price_shipping",
    {
      description: "Price a parcel to a country. Each kilogram begun is charged.",
      inputSchema: z.object({ country: z.enum(Object.keys(rates)), kilograms: z.number() }),
    },
    async ({ country, kilograms }) => {
      const price = rates[country].base + rates[country].perKilogram * Math.ceil(kilograms);
      return { content: [{ type: "text", text: `Shipping: ${price.toFixed(2)} EUR` }] };
    },
  );
  return server;
});
