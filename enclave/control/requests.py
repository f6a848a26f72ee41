"""Answers one request from the runner's own user, or from root."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import msgspec

from attest.errors import BadInput, Problem
from enclave.control.channel import ANSWER_SECONDS, FORMAT, MAX_REQUEST_BYTES
from enclave.control.live import LiveRun
from enclave.control.starting import StartingRun


class _Version(msgspec.Struct):
    format: int


class _Request(_Version, forbid_unknown_fields=True):
    do: Literal["list", "kill", "withdraw"]
    id: str | None  # None means every run, so it has no default
    rule: str = ""


async def answer(
    connection: socket.socket, runs: Callable[[], list[LiveRun | StartingRun]]
) -> None:
    """Read one request, carry it out on `runs()`, reply, and close the connection."""
    loop = asyncio.get_running_loop()
    with connection, suppress(OSError):  # TimeoutError is one
        async with asyncio.timeout(ANSWER_SECONDS):
            line = b""
            while b"\n" not in line and len(line) <= MAX_REQUEST_BYTES:
                if not (received := await loop.sock_recv(connection, MAX_REQUEST_BYTES)):
                    return
                line += received
            try:
                reply = await _carry_out(_decode(line), runs())
            except Problem as problem:
                reply = {"error": problem.cause, "remedy": problem.remedy}
            encoded = msgspec.json.encode({"format": FORMAT, **reply})
            await loop.sock_sendall(connection, encoded + b"\n")


def _decode(line: bytes) -> _Request:
    if len(line) > MAX_REQUEST_BYTES:
        raise BadInput(f"The request is longer than {MAX_REQUEST_BYTES:,} bytes.")
    try:
        if (version := msgspec.json.decode(line, type=_Version).format) != FORMAT:
            raise BadInput(
                f"The request has format {version}; this runner reads {FORMAT}.",
                "Use the release of enclave-runner that started the run.",
            )
        return msgspec.json.decode(line, type=_Request)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadInput(f"The runner cannot read that request: {error}.") from None


async def _carry_out(request: _Request, runs: list[LiveRun | StartingRun]) -> dict[str, object]:
    chosen = [run for run in runs if request.id in (None, run.id)]
    closed = 0
    if request.do == "kill":
        await asyncio.gather(*(run.kill() for run in chosen))
    elif request.do == "withdraw":
        closed = sum(run.withdraw(request.rule) for run in chosen)
    return {"runs": [run.describe() for run in chosen], "closed": closed}
