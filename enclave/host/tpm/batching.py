"""Lets all the runs that wait for a TPM share its next quote, within a process and across them.

So a run waits for two quotes at most, however many runs there are. `attest.tpm.batch` says why a
shared quote binds each of them.
"""

import asyncio
import fcntl
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from attest.wire.encoding import b64
from enclave.host.quotes import Evidence

Quote = Callable[[bytes], Awaitable[Evidence]]

_POLL_SECONDS = 0.02
_TURN_SECONDS = 2.5  # after this long, the process that holds the lock counts as stopped
_REQUEST = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{16}")


class QuoteBatcher:
    """`quote` makes one quote. `queue` names the folder of those who share that TPM, if any do."""

    def __init__(self, quote: Quote, queue: Path | None) -> None:
        self._quote, self._queue = quote, queue
        self._waiting: list[tuple[bytes, asyncio.Future[Evidence]]] = []
        self._worker: asyncio.Task[None] | None = None
        self._polling = asyncio.Lock()  # only this process's oldest request watches the queue

    async def quote(self, qualifying_data: bytes) -> Evidence:
        """Evidence from a quote that begins after this call, so its PCRs are no older."""
        if self._queue:
            with suppress(OSError):  # on a full or read-only disk, share within this process
                return await self._through_queue(self._queue, qualifying_data)
        answer: asyncio.Future[Evidence] = asyncio.get_running_loop().create_future()
        self._waiting.append((qualifying_data, answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._serve())
        return await answer

    async def close(self) -> None:
        """Stop the task that serves calls made without a queue, and cancel those that wait."""
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        for _, answer in self._waiting:
            answer.cancel()

    async def _serve(self) -> None:
        while batch := self._waiting.copy():
            try:
                results = await _quote_all(self._quote, [data for data, _ in batch])
            except Exception as error:  # noqa: BLE001 (each caller raises it)
                for _, answer in batch:
                    if not answer.cancelled():
                        answer.set_exception(error)
            else:
                for (_, answer), evidence in zip(batch, results, strict=True):
                    if not answer.cancelled():
                        answer.set_result(evidence)
            del self._waiting[: len(batch)]

    async def _through_queue(self, folder: Path, data: bytes) -> Evidence:
        """A request is a file named for its data. Whoever gets the lock answers all of them."""
        folder.mkdir(mode=0o700, exist_ok=True)
        own = folder / f"{data.hex()}.{os.urandom(8).hex()}"
        with own.open("xb+") as request:
            try:
                async with self._polling:
                    return await _await_answer(self._quote, data, own, request)
            finally:
                own.unlink(missing_ok=True)


async def _quote_all(quote: Quote, leaves: Sequence[bytes]) -> list[Evidence]:
    from attest.tpm.batch import build_tree  # its package imports `cryptography`, which is slow

    root, paths = build_tree(leaves)
    evidence = await quote(root)
    return [{**evidence, "batch_path": [*map(b64, path)]} if path else evidence for path in paths]


async def _await_answer(quote: Quote, data: bytes, own: Path, request: BinaryIO) -> Evidence:
    lock, deadline = own.with_name("lock"), time.monotonic() + _TURN_SECONDS
    while True:
        with _try_lock(lock) as has_turn:
            request.seek(0)
            with suppress(ValueError):  # there is no answer yet, or only part of one
                return dict(json.loads(request.readline()))
            if has_turn:
                return await _answer_all(quote, data, own)
        if time.monotonic() > deadline:
            lock.unlink(missing_ok=True)  # two turns at once are slower, and no less right
            deadline += _TURN_SECONDS
        await asyncio.sleep(_POLL_SECONDS)


async def _answer_all(quote: Quote, data: bytes, own: Path) -> Evidence:
    others = [
        path for path in own.parent.iterdir() if _REQUEST.fullmatch(path.name) and path != own
    ]
    ours, *theirs = await _quote_all(quote, [data, *(bytes.fromhex(path.stem) for path in others)])
    for path, evidence in zip(others, theirs, strict=True):
        _answer(path, evidence)
    return ours


def _answer(request: Path, evidence: Evidence) -> None:
    # Whoever asked holds the file open. Removing it here leaves nothing of one who has died.
    with suppress(OSError), open(os.open(request, os.O_WRONLY | os.O_APPEND), "wb") as file:
        request.unlink()
        file.write(json.dumps(evidence).encode() + b"\n")


@contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            has_lock = False
        else:
            has_lock = True
        try:
            yield has_lock
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may still have the descriptor
