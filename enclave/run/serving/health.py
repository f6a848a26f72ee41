"""Answers probes, at an address of their own: a prober has no certificate, and is no caller."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

Health = Literal["starting", "standing by", "serving", "stopping"]

MAX_PROBES = 16  # at once
_SECONDS, _BYTES = 2.0, 4096
_PASSES: dict[bytes, tuple[Health, ...]] = {
    b"/live": ("starting", "standing by", "serving", "stopping"),
    b"/ready": ("serving",),
    b"/ready-or-standby": ("standing by", "serving"),
}


@asynccontextmanager
async def answering_probes(
    listener: socket.socket, health: Callable[[], Health]
) -> AsyncIterator[None]:
    """Tell whoever asks how the service stands. It is the host's word, and proves nothing."""
    probes: list[asyncio.StreamWriter] = []

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        probes.append(writer)
        for oldest in probes[:-MAX_PROBES]:  # so that idle connections cannot fail a real probe
            oldest.close()
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_SECONDS):
                writer.write(_reply(await reader.readuntil(b"\r\n\r\n"), health()))
        probes.remove(writer)
        writer.close()

    server = await asyncio.start_server(answer, sock=listener, limit=_BYTES)
    try:
        yield
    finally:
        server.close()


def _reply(request: bytes, health: Health) -> bytes:
    path = request.partition(b" ")[2].partition(b" ")[0]
    if path not in _PASSES:
        status, text = "404 Not Found", b" ".join(_PASSES).decode()
    else:
        status, text = "200 OK" if health in _PASSES[path] else "503 Service Unavailable", health
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n"
    return f"{head}{text}\n".encode()
