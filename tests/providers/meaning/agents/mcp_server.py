"""The mcp package's own server: mcp_server.py SOCKET PEM. It prints each call of a tool."""

import socket
import sys

import uvicorn
from mcp.server import MCPServer

server = MCPServer("desk", log_level="ERROR")
for name in ("search", "refund", "erase"):

    def tool(what: str, name: str = name) -> str:
        print(name, what, flush=True)
        return "Done."

    server.add_tool(tool, name)

app = server.streamable_http_app(host="api.model.test")
config = uvicorn.Config(app, ssl_certfile=sys.argv[2], log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
