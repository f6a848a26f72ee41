"""The agent's output during a learning run: masked, escaped, and marked as the agent's."""

import codecs
import io
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from attest.base.files import write_all
from attest.base.text import printable
from enclave.guest.masking import Masker

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MARK = "agent | "


class Transcript:
    """No line of the agent's can pass for one of the proposal, on a terminal or in a log."""

    def __init__(self, sink: BinaryIO, secrets: Mapping[bytes, str]) -> None:
        self._sink, self._lock, self._in_a_line = sink, threading.Lock(), False
        self.stdout, self.stderr = (_Stream(self, Masker(secrets)) for _ in range(2))

    def show(self, text: str) -> None:
        with self._lock:
            shown = []
            for line in printable(text.replace("\r\n", "\n").expandtabs()).splitlines(True):
                shown += [line] if self._in_a_line else [MARK, line]
                self._in_a_line = not line.endswith("\n")
            write_all(self._sink, "".join(shown).encode())

    def end_line(self) -> None:
        """Call this before a remark of ours, which could otherwise continue the agent's line."""
        with self._lock, suppress(OSError):
            if self._in_a_line:
                self._in_a_line = False
                write_all(self._sink, b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self.stdout.close()
            self.stderr.close()
        self.end_line()


class _Stream(io.RawIOBase):
    def __init__(self, transcript: Transcript, masker: Masker) -> None:
        self._transcript, self._masker = transcript, masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: "ReadableBuffer") -> int:
        chunk = bytes(data)
        self._transcript.show(self._decoder.decode(self._masker.feed(chunk)))
        return len(chunk)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._transcript.show(self._decoder.decode(self._masker.feed(b"", last=True), True))
