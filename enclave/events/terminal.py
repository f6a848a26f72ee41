"""An agent's output on its way to a terminal, which would obey whatever sequences it holds."""

import codecs
import io
import re
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from attest.base.files import write_all

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_SEQUENCE = 64  # characters

_PARAMETERS = rf"[0-9;]{{0,{MAX_SEQUENCE}}}"
_UNFINISHED = re.compile(rf"\x1b(?:\[{_PARAMETERS})?\Z")
_CONTROL = re.compile(rf"\x1b\[({_PARAMETERS})([mK])|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
# Weight, slant, underline and the text's colour. No background or reverse video: those are kept
# for the runner's own words. Terminals disagree on malformed colours, so only exact forms pass.
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
_STYLE = re.compile(rf"(?:(?:0?[0-4]|2[2-4]|3[0-79]|9[0-7]|38;5;{_BYTE}|38;2(?:;{_BYTE}){{3}})?;)*")
_RESET = "\x1b[m"

# Else stdout's half-written sequence could be finished by stderr's text.
_writing = threading.Lock()


class TerminalFilter(io.RawIOBase):
    """Text, colours, carriage returns and erasing in the line pass. The rest is shown, escaped."""

    def __init__(self, terminal: BinaryIO) -> None:
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._styled = False

    def write(self, data: "ReadableBuffer") -> int:
        chunk = bytes(data)
        text = self._held + self._decoder.decode(chunk)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - MAX_SEQUENCE - 2))
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        self._show(_CONTROL.sub(self._made_safe, text[:cut]))
        return len(chunk)

    def close(self) -> None:
        if not self.closed:
            rest = _CONTROL.sub(self._made_safe, self._held + self._decoder.decode(b"", True))
            with suppress(OSError):  # the terminal has gone
                self._show(rest + (_RESET if self._styled else ""))
        super().close()

    def _made_safe(self, control: re.Match[str]) -> str:
        parameters, action = control.groups()
        if action is None:
            return control[0].encode("unicode_escape").decode()
        if action == "K":
            return control[0]
        self._styled = True
        return control[0] if _STYLE.fullmatch(f"{parameters};") else _RESET

    def _show(self, text: str) -> None:
        if text:
            with _writing:
                write_all(self._terminal, text.encode())
