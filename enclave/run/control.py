"""The run's own endpoint, which its guest calls for quotes and tells of its progress.

Once the agent runs it can call here too, so all is bounded, and nothing on offer is more than a
quote over this run's own measurement.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Self

import msgspec

from attest.errors import Problem

MAX_MESSAGE_BYTES = 64 * 1024
MAX_CONNECTIONS = 4
MESSAGES_PER_SECOND = 100
MESSAGE_BURST = 100


class _Message(msgspec.Struct, tag_field="kind", forbid_unknown_fields=True):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Ready(_Message, tag="ready"):
    pass


class StepDone(_Message, tag="step"):
    name: Annotated[str, msgspec.Meta(max_length=32)]
    seconds: float


class TpmQuote(_Message, tag="tpm-quote"):
    qualifying_data: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class SgxQuote(_Message, tag="sgx-quote"):
    report_data: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]


class Lease(_Message, tag="lease"):
    statement: str


class Fingerprints(_Message, tag="fingerprints"):
    """Of a secret's value: see `enclave.events.masking`."""

    secret: str
    salt: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    length: Annotated[int, msgspec.Meta(ge=4, le=8)]
    digests: bytes
    unusual: bool


class Starting(_Message, tag="starting"):
    pass


class Closed(_Message, tag="closed"):
    countersignature: str


class Unclosed(_Message, tag="unclosed"):
    refused: bool
    code: str
    cause: str
    whole: bool  # the guest's last work succeeded
    statement: str = ""  # its signed closing statement, with which the run can close late


class Stopped(_Message, tag="stopped"):
    refused: bool
    code: str
    cause: str
    remedy: str


Message = (
    Ready
    | StepDone
    | TpmQuote
    | SgxQuote
    | Lease
    | Fingerprints
    | Starting
    | Closed
    | Unclosed
    | Stopped
)
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Throttle:
    """A token bucket that makes the caller wait."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second
        self._headroom = burst * self._interval
        self._paid_until = 0.0

    def delay(self, now: float) -> float:
        self._paid_until = max(self._paid_until, now) + self._interval
        return max(0.0, self._paid_until - now - self._headroom)

    async def wait(self) -> None:
        if delay := self.delay(time.monotonic()):
            await asyncio.sleep(delay)


class ControlEndpoint:
    """`answer` returns the reply, or None for a message that takes none."""

    def __init__(
        self, listener: socket.socket, answer: Callable[[Message], Awaitable[object]]
    ) -> None:
        self._listener = listener
        self._answer = answer
        self._throttle = Throttle(MESSAGES_PER_SECOND, MESSAGE_BURST)
        self._workers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._workers.append(asyncio.create_task(self._accept()))
        return self

    async def __aexit__(self, *_: object) -> None:
        workers = list(self._workers)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        room = asyncio.Semaphore(MAX_CONNECTIONS)
        while True:
            await room.acquire()
            await self._throttle.wait()
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, say; the throttle spaces the retries
                room.release()
                continue
            worker = asyncio.create_task(self._serve(connection))
            self._workers.append(worker)
            for tidy in (self._workers.remove, lambda _: room.release(), _closer(connection)):
                worker.add_done_callback(tidy)

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        pending = b""
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while len(pending) <= MAX_MESSAGE_BYTES:
                await self._throttle.wait()
                line, complete, rest = pending.partition(b"\n")
                if complete:
                    pending = rest
                    if (reply := await self._reply_to(line)) is not None:
                        await loop.sock_sendall(connection, msgspec.json.encode(reply) + b"\n")
                elif received := await loop.sock_recv(connection, MAX_MESSAGE_BYTES):
                    pending += received
                else:
                    return
        except OSError:
            return

    async def _reply_to(self, line: bytes) -> object:
        try:
            message = _DECODER.decode(line)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            return {"error": f"The runner cannot read that message: {error}."}
        try:
            return await self._answer(message)
        except Problem as problem:
            return {"error": problem.cause, "remedy": problem.remedy}


def _closer(connection: socket.socket) -> Callable[[object], None]:
    return lambda _: connection.close()
