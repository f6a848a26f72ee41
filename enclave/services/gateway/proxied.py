"""Asking an HTTP proxy for a tunnel (RFC 9110, section 9.3.6)."""

import asyncio
import re
import socket

from attest.base.net.proxy import Proxy
from attest.errors import Unavailable

MAX_REPLY_BYTES = 16 * 1024
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")


async def open_tunnel(connection: socket.socket, proxy: Proxy, host: str, port: int) -> None:
    """Once this returns, `connection` leads to the host, and none of its bytes has been read."""
    await asyncio.get_running_loop().sock_sendall(connection, proxy.connect_request(host, port))
    match = _STATUS.match(await _read_head(connection))
    if not match:
        raise Unavailable("the proxy's reply is not HTTP")
    if not match[1].startswith(b"2"):
        raise Unavailable(proxy.refusal(int(match[1])))


async def _read_head(connection: socket.socket) -> bytes:
    # A byte at a time: a server that speaks first may be right behind the blank line.
    loop, head = asyncio.get_running_loop(), bytearray()
    while not head.endswith((b"\n\r\n", b"\n\n")):
        if len(head) == MAX_REPLY_BYTES:
            raise Unavailable(f"the proxy's reply is longer than {MAX_REPLY_BYTES:,} bytes")
        if not (byte := await loop.sock_recv(connection, 1)):
            raise Unavailable("the proxy closed the connection")
        head += byte
    return bytes(head)
