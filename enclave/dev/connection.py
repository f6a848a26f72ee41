"""The runner's connection to one process of the development broker, for as long as that lives."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import msgspec

from enclave.dev.process import BrokerProcess

Reply = dict[str, Any] | None  # None if the process ended without answering


class Connection(asyncio.Protocol):
    """Requests are answered in order, so one can be sent by a caller who cannot wait."""

    def __init__(self, process: BrokerProcess, on_loss: Callable[[], None]) -> None:
        self._process, self._on_loss = process, on_loss
        self._replies: deque[asyncio.Future[Reply]] = deque()
        self._received = b""
        self._transport: asyncio.WriteTransport | None = None
        self.is_open = True

    async def open(self, settings: dict[str, object]) -> Self:
        """Tell the process its settings. It is killed if this fails or is cancelled."""
        channel = self._process.channel
        try:
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=channel)
        except BaseException:
            self.close()
            raise
        self._transport.write(msgspec.json.encode(settings) + b"\n")
        return self

    def send(self, kind: str, **fields: object) -> asyncio.Future[Reply]:
        """Send a request now. Whether anyone awaits its reply makes no difference."""
        line = msgspec.json.encode({"kind": kind, **fields}) + b"\n"
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        if self.is_open and self._transport:
            self._replies.append(reply)
            self._transport.write(line)
        else:
            reply.set_result(None)
        return reply

    def close(self, last: Reply = None) -> None:
        """End the process, and give `last` to all who wait for a reply."""
        self.is_open = False
        self._process.kill()
        if self._transport:
            self._transport.close()
        while self._replies:
            self._answer(last)

    def data_received(self, data: bytes) -> None:
        *lines, self._received = (self._received + data).split(b"\n")
        for reply in map(msgspec.json.decode, lines):
            if reply.get("fatal"):  # it could not start, and the next one may
                self.close(reply)
                return
            self._answer(reply)

    def connection_lost(self, _: Exception | None) -> None:
        if self.is_open:
            self.close()
            self._on_loss()

    def _answer(self, reply: Reply) -> None:
        if not (waiting := self._replies.popleft()).cancelled():
            waiting.set_result(reply)
