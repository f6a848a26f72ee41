"""The agent's standard streams. It gets pipes, never the caller's own files or terminal."""

import io
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from attest.base.files import write_all
from enclave.events.report import Ending, cause_of

MAX_CAPTURED_BYTES = 16 * 1024 * 1024
MAX_LOG_BYTES = 16 * 1024
_CHUNK_BYTES = 64 * 1024
_RETRY_SECONDS = 0.05
_TRIES_AFTER_THE_END = 5  # of the run, whose report waits for them


class Output:
    """A pipe from the agent, copied to a file or else captured.

    A thread does the copying, so that a reader who stalls holds up this agent and nothing else.
    """

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        self.limit = MAX_CAPTURED_BYTES
        self.admit: Callable[[bytes], bytes] = bytes  # the part of a chunk that may pass
        self._copying = False
        self.captured = bytearray()
        self.truncated = False
        self.error = ""  # why the file did not take all of it

    def send_to(self, sink: BinaryIO | None) -> None:
        import asyncio  # not before the launch

        loop, self._drained = asyncio.get_running_loop(), asyncio.Event()
        self._copying = True
        _in_background(
            lambda: self._copy(sink), lambda: loop.call_soon_threadsafe(self._drained.set)
        )

    def close(self) -> None:
        if not self._copying:
            os.close(self._ours)

    async def drained(self) -> None:
        """Wait for the end of the copying that `send_to` began."""
        await self._drained.wait()

    def _source(self) -> int:
        return self._ours

    def _copy(self, sink: BinaryIO | None) -> None:
        with open(self._source(), "rb", buffering=0) as pipe:
            while chunk := pipe.read(_CHUNK_BYTES):
                chunk = self.admit(chunk)
                try:
                    if sink is not None:
                        write_all(sink, chunk)
                except BrokenPipeError:
                    # Its reader has left. The agent's pipe closes too, as in a shell's pipeline.
                    self.error = "its reader left"
                    return
                except Exception as error:  # noqa: BLE001 (the sink can be any caller's object)
                    # The agent runs on, because its other results are worth having.
                    self.error, sink = cause_of(error), None
                if sink is None:
                    room = self.limit - len(self.captured)
                    self.captured += chunk[:room]
                    self.truncated |= len(chunk) > room


class DialledOutput(Output):
    """Output that comes by the first connection to `listener`, and not by a pipe.

    The pipe only says when to stop waiting for a guest that died before it could connect.
    """

    def __init__(self, listener: socket.socket) -> None:
        super().__init__()
        self._listener = listener.dup()
        self._keep_waiting = open(self.theirs, "wb")  # noqa: SIM115 (closed by `drained` or `close`)

    def close(self) -> None:
        super().close()
        self._keep_waiting.close()
        if not self._copying:
            self._listener.close()

    async def drained(self) -> None:
        self._keep_waiting.close()
        await super().drained()

    def _source(self) -> int:
        with self._listener as listener, open(self._ours, "rb") as pipe:
            either = select.poll()
            for each in (listener, pipe):
                either.register(each, select.POLLIN)
            listener.setblocking(False)
            tries_left = _TRIES_AFTER_THE_END
            while listener.fileno() in (ready := dict(either.poll())):
                try:
                    connection, _ = listener.accept()
                except OSError as error:  # out of descriptors, say
                    if self._ours in ready and not (tries_left := tries_left - 1):
                        self.error = cause_of(error)
                        raise
                    time.sleep(_RETRY_SECONDS)
                else:
                    connection.setblocking(True)
                    return connection.detach()
        raise ConnectionError("the guest never connected")


class Input:
    """A pipe to the agent."""

    def __init__(self) -> None:
        self.theirs, ours = os.pipe()
        self._pipe = open(ours, "wb", buffering=0)  # noqa: SIM115 (closed by `feed` or `close`)
        self._feeding = False
        self.error = ""  # why the source could not be read to its end

    def feed(self, source: bytes | BinaryIO) -> None:
        stream = io.BytesIO(source) if isinstance(source, bytes) else source

        def copy() -> None:
            with self._pipe:
                while chunk := self._read(stream):
                    write_all(self._pipe, chunk)

        self._feeding = True
        _in_background(copy)

    def _read(self, source: BinaryIO) -> bytes:
        try:
            read = getattr(source, "read1", source.read)  # do not wait for a whole chunk
            while (chunk := read(_CHUNK_BYTES)) is None:  # it is non-blocking, and empty
                select.select([source], [], [])
        except Exception as error:  # noqa: BLE001 (the source can be any caller's object)
            self.error = cause_of(error)  # the agent sees only an end of file
            return b""
        return bytes(chunk)

    def close(self) -> None:
        if not self._feeding:
            self._pipe.close()


class Console:
    """The three streams of one run and, under a library OS, its log."""

    def __init__(self) -> None:
        self.stdin, self.stdout, self.stderr = Input(), Output(), Output()
        self._theirs = [self.stdin.theirs, self.stdout.theirs, self.stderr.theirs]
        self.log: Output | None = None

    def take_stderr_from(self, listener: socket.socket) -> None:
        """From now on the jail's descriptor 2 is the library OS's log, and not the agent's."""
        self.log, self.stderr = self.stderr, DialledOutput(listener)
        self.log.limit = MAX_LOG_BYTES
        self.log.send_to(None)

    def fault(self) -> Ending | None:
        """What was lost on the way to or from the agent. Call it once the output has drained."""
        if self.stdin.error:
            reason = f"The agent got only part of its stdin: {self.stdin.error}."
            return Ending("incomplete", "stdin-lost", reason, "Trust no result of this run.")
        for name, stream in (("stdout", self.stdout), ("stderr", self.stderr)):
            if stream.error:
                reason = f"Part of the agent's {name} could not be written: {stream.error}."
                return Ending("incomplete", f"{name}-lost", reason)
        if self.stdout.truncated:
            reason = f"Only the first {self.stdout.limit:,} bytes of the agent's stdout were kept."
            return Ending("incomplete", "stdout-lost", reason, "Give `stdout` a file.")
        return None

    def handed_over(self) -> None:
        """Close our copies of the agent's pipe ends, so that its exit ends the output."""
        while self._theirs:
            os.close(self._theirs.pop())

    def close(self) -> None:
        self.handed_over()
        for stream in (self.stdin, self.stdout, self.stderr):
            stream.close()


def _in_background(work: Callable[[], None], then: Callable[[], object] = lambda: None) -> None:
    def run() -> None:
        try:
            with suppress(OSError, ValueError):  # the other end was closed
                work()
        finally:
            with suppress(RuntimeError):  # the event loop has gone
                then()

    threading.Thread(target=run, daemon=True).start()
