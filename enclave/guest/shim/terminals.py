"""Pseudo-terminals, which Gramine lacks: two channels, with the usual treatment of characters."""

import errno
import os
import signal
import stat
import struct
from contextlib import suppress
from itertools import count

from enclave.guest.shim import PIPE_BYTES
from enclave.guest.shim.nodes import Folder, fail
from enclave.guest.shim.pipes import Channel, End, Stream
from enclave.guest.shim.process import Process, note_signal

_SETTINGS = struct.Struct("<4Ix19s")  # the kernel's `struct termios`
_DEFAULTS = _SETTINGS.pack(
    0x500, 0x5, 0xBF, 0x8A3B, b"\3\x1c\x7f\x15\4\0\1\0\x11\x13\x1a\0\x12\x0f\x17\x16"
)
_MAX_LINE_BYTES = 4095  # Linux drops the rest too
_ICRNL, _OPOST_AND_ONLCR, _ISIG, _ICANON, _ECHO = 0x100, 0x5, 0x1, 0x2, 0x8
_TCGETS, _TCSETS, _TCSETSW, _TCSETSF, _TCSBRK, _TCFLSH = (
    0x5401,
    0x5402,
    0x5403,
    0x5404,
    0x5409,
    0x540B,
)
_TIOCSCTTY, _TIOCGPGRP, _TIOCSPGRP, _TIOCGWINSZ, _TIOCSWINSZ = (
    0x540E,
    0x540F,
    0x5410,
    0x5413,
    0x5414,
)
_TIOCGPTN, _TIOCSPTLCK = 0x80045430, 0x40045431


class _Screen(Channel):
    """What programs write, for the master to read."""

    def __init__(self, terminal: "Terminal") -> None:
        super().__init__(reopens=True)
        self._terminal = terminal

    def read(self, length: int, peeks: bool) -> bytes:
        if not self.data:
            fail(errno.EIO if self.is_readable else errno.EAGAIN)
        return super().read(length, peeks)

    def write(self, data: bytes, overfills: bool) -> int:
        if not self.readers:
            fail(errno.EIO)
        self.show(data := self.what_fits(data, overfills))
        return len(data)

    def show(self, data: bytes) -> None:
        output = _SETTINGS.unpack(self._terminal.settings)[1]
        translates = output & _OPOST_AND_ONLCR == _OPOST_AND_ONLCR
        self.data += data.replace(b"\n", b"\r\n") if translates else data


class _Keyboard(Channel):
    """What the master types. `data` is the line being edited, and `lines` are for programs."""

    def __init__(self, terminal: "Terminal") -> None:
        super().__init__(reopens=True)
        self._terminal = terminal
        self.lines: list[bytes] = []

    @property
    def pending(self) -> int:
        return sum(len(line) or 1 for line in self.lines)

    def read(self, length: int, peeks: bool) -> bytes:
        if not self.lines:
            return fail(errno.EAGAIN) if self.writers else b""
        line = self.lines.pop(0)
        self.lines[:0] = [line[length:]] if line[length:] else []
        return line[:length]

    def write(self, data: bytes, overfills: bool) -> int:
        terminal, data = self._terminal, self.what_fits(data, overfills)
        inputs, _, _, local, special = _SETTINGS.unpack(terminal.settings)
        interrupt, quit_, erase, kill, end = (each or None for each in special[:5])
        signals = {interrupt: signal.SIGINT, quit_: signal.SIGQUIT} if local & _ISIG else {}
        for byte in data.replace(b"\r", b"\n") if inputs & _ICRNL else data:
            echo = bytes([byte])
            if byte in signals:
                self.data.clear()
                terminal.send(signals[byte])
                echo = bytes([ord("^"), byte ^ 0x40])
            elif local & _ICANON and byte in (erase, kill):
                echo = b"\b \b" * len(self.data[-1 if byte == erase else 0 :])
                del self.data[-1 if byte == erase else 0 :]
            elif local & _ICANON and byte in (end, ord("\n")):
                echo = b"" if byte == end else echo
                self.end_line(echo)
            elif len(self.data) < _MAX_LINE_BYTES or not local & _ICANON:
                self.data.append(byte)
            if local & _ECHO and terminal.screen.pending < PIPE_BYTES:
                terminal.screen.show(echo)
        if self.data and not local & _ICANON:
            self.end_line()
        terminal.screen.signal()
        return len(data)

    def end_line(self, ending: bytes = b"") -> None:
        self.lines.append(bytes(self.data) + ending)
        self.data.clear()


class Terminal(Stream):
    """/dev/pts/N."""

    def __init__(self) -> None:
        self.screen, self.keyboard = _Screen(self), _Keyboard(self)
        super().__init__(stat.S_IFCHR | 0o620, self.keyboard)
        self.settings, self._size, self._pid = _DEFAULTS, bytes(8), 0

    def open(self, flags: int) -> End:
        end = End(self, flags, self.keyboard, self.screen)
        end.has_peer = True
        return end

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self._pid > 1:
                note_signal(self._pid)
                os.kill(self._pid, number)

    def control(self, process: Process, request: int, data: bytes) -> bytes:
        """An `ioctl`. `data` is what its argument points to, and so is the result."""
        if request == _TCGETS:
            return self.settings
        if request == _TIOCGWINSZ:
            return self._size
        if request in (_TIOCGPTN, _TIOCGPGRP):
            return struct.pack("<i", int(self.name) if request == _TIOCGPTN else self._pid)
        if request in (_TCSETS, _TCSETSW, _TCSETSF):
            self.settings = data
        elif request == _TIOCSWINSZ:
            self._size = data
            self.send(signal.SIGWINCH)
        elif request in (_TIOCSCTTY, _TIOCSPGRP):
            self._pid = int.from_bytes(data, "little", signed=True) or process.pid
        elif request not in (_TCSBRK, _TCFLSH, _TIOCSPTLCK):
            fail(errno.ENOTTY)
        if request in (_TCSETSF, _TCFLSH):
            self.keyboard.lines.clear()
            self.keyboard.data.clear()
        return b""


class _Master(End):
    def __init__(self, terminal: Terminal, folder: Folder, flags: int) -> None:
        super().__init__(terminal, flags, terminal.screen, terminal.keyboard)
        self._terminal, self._folder, self.has_peer = terminal, folder, True

    def close(self) -> None:
        super().close()
        self._folder.drop(self.node.name)
        self._terminal.send(signal.SIGHUP)


class Multiplexer(Stream):
    """/dev/ptmx, each opening of which makes a terminal in `folder`."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(stat.S_IFCHR | 0o666, Channel())
        self._folder = folder

    def open(self, flags: int) -> End:
        name = next(name for n in count() if (name := b"%d" % n) not in self._folder.children)
        self._folder.add(name, terminal := Terminal())
        return _Master(terminal, self._folder, flags)
