"""Unpacks an archive that an attacker may have written, as its bytes arrive.

`tarfile` parses each header and does nothing else: it would follow extensions and links that this
format does not have. Only folders and regular files are made, each under a name that is new, in a
folder that was empty. So there is never a link to follow.
"""

import json
import tarfile
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from enclave.contract.sealed import archive
from enclave.contract.sealed.archive import BLOCK, Label, Malformed, NewerFormat
from enclave.contract.sealed.disk import FILE_SYSTEM, Disk

_T = TypeVar("_T")
# Yields the most bytes that it can take next, and is sent at least one.
_Parser = Generator[int, memoryview, _T]
_END = bytes(BLOCK)
_OWN_ENTRIES = 5  # `files`, the console's folder with its two files, and what was left out


class Unpacker:
    """`on_label` may raise, to stop before any file is made. `skip` names a folder to pass over.

    With no `root`, the archive is only read.
    """

    def __init__(
        self,
        root: bytes | None,
        on_label: Callable[[Label], None] = lambda _: None,
        skip: bytes = b"",
        disk: Disk = FILE_SYSTEM,
    ) -> None:
        self._root, self._on_label, self._skip, self._disk = root, on_label, skip, disk
        self.left_out: list[str] = []
        self.files = self.bytes = 0
        self._ended = False
        self._parser = self._parse()
        self._wanted = next(self._parser)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            piece, rest = rest[: self._wanted], rest[self._wanted :]
            self._wanted = self._parser.send(piece)

    def finish(self) -> None:
        if not self._ended:
            raise Malformed("it ends too early")

    def close(self) -> None:
        self._parser.close()

    def _parse(self) -> _Parser[None]:
        first = yield from _header()
        if first is None or first[0] != archive.LABEL:
            raise Malformed("it is not a sealed folder")
        self._on_label(_checked_label((yield from _note(first[1]))))
        entries = 0
        while found := (yield from _header()):
            name, info = found
            if name == archive.LEFT_OUT:
                self.left_out = _checked_lines((yield from _note(info)))
            elif name != archive.FILES or not info.isdir():
                yield from self._make(checked_path(name), info)
            entries += 1
            if entries > archive.MAX_ENTRIES + _OWN_ENTRIES:
                raise Malformed(f"it has more than {archive.MAX_ENTRIES:,} entries")
        self._ended = True
        while True:
            padding = yield 2**20
            if padding.tobytes().count(0) != len(padding):
                raise Malformed("it has data after its end")

    def _make(self, path: bytes, info: tarfile.TarInfo) -> _Parser[None]:
        if self.bytes + info.size > archive.MAX_BYTES:
            raise Malformed(f"it claims more than {archive.MAX_BYTES >> 40} TiB")
        if self._root is None or path.partition(b"/")[0] == self._skip:
            yield from _copy(info.size, len)
            return
        with ExitStack() as opened:
            try:
                if info.isdir():
                    self._disk.make_folder(self._root + b"/" + path, 0o700)
                    return
                mode = 0o700 if info.mode & 0o100 else 0o600
                write = opened.enter_context(self._disk.making_file(self._root + b"/" + path, mode))
            except FileExistsError:
                raise Malformed(f"it holds {_shown(path)} twice") from None
            except (FileNotFoundError, NotADirectoryError):
                raise Malformed(f"{_shown(path)} is in no folder that it holds") from None
            yield from _copy(info.size, write)
        self.files += 1
        self.bytes += info.size


def _header() -> _Parser[tuple[bytes, tarfile.TarInfo] | None]:
    """The next member's name and header, or None at the end."""
    block = yield from _exactly(BLOCK)
    if block == _END:
        return None
    info = _parsed(block)
    name = info.name.encode("latin-1")
    if info.type == tarfile.GNUTYPE_LONGNAME:
        if info.size > 2 * archive.MAX_PATH_BYTES:
            raise Malformed(f"it has a path of more than {archive.MAX_PATH_BYTES:,} bytes")
        name = (yield from _content(info.size)).removesuffix(b"\0")
        info = _parsed((yield from _exactly(BLOCK)))
        name = name.removesuffix(b"/") if info.isdir() else name
    if info.type in (tarfile.SYMTYPE, tarfile.LNKTYPE):
        raise Malformed(f"{_shown(name)} is a link")
    if info.type != tarfile.REGTYPE and (info.type != tarfile.DIRTYPE or info.size):
        raise Malformed(f"{_shown(name)} is neither a folder nor a regular file")
    return name, info


def _parsed(block: bytes) -> tarfile.TarInfo:
    try:
        info = tarfile.TarInfo.frombuf(block, "latin-1", "strict")
    except (tarfile.HeaderError, ValueError):
        raise Malformed("it is not a sealed folder, or has a damaged header") from None
    if info.size < 0:
        raise Malformed("it has a file of negative size")
    return info


def checked_path(name: bytes) -> bytes:
    """A member's path below `files`, if it stays there and is within the limits."""
    top, _, path = name.partition(b"/")
    parts = path.split(b"/")
    if top != archive.FILES or b"\0" in path or {b"", b".", b".."} & {*parts}:
        raise Malformed(f"the path {_shown(name)} leaves the folder")
    if len(path) > archive.MAX_PATH_BYTES or max(map(len, parts)) > 255:
        raise Malformed("it has a path or a name that is too long")
    if len(parts) > archive.MAX_DEPTH:
        raise Malformed(f"it has folders more than {archive.MAX_DEPTH} deep")
    return path


def _checked_label(label: Any) -> Label:
    version = label.get("format") if isinstance(label, dict) else None
    if type(version) is int and version > archive.FORMAT:
        raise NewerFormat(f"it has format {version}, and this release reads {archive.FORMAT}")
    if version != archive.FORMAT or not isinstance(label.get("key"), str):
        raise Malformed("its label is damaged")
    return cast("Label", label)


def _checked_lines(lines: Any) -> list[str]:
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise Malformed("its list of what was left out is damaged")
    return lines


def _note(info: tarfile.TarInfo) -> _Parser[Any]:
    if info.size > archive.MAX_NOTE_BYTES:
        raise Malformed(f"it has a note of more than {archive.MAX_NOTE_BYTES:,} bytes")
    text = yield from _content(info.size)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed("it has a note that is not JSON") from None


def _content(size: int) -> _Parser[bytes]:
    return (yield from _exactly(size + -size % BLOCK))[:size]


def _exactly(size: int) -> _Parser[bytes]:
    data = bytearray()
    while len(data) < size:
        data += yield size - len(data)
    return bytes(data)


def _copy(size: int, take: Callable[[memoryview], object]) -> _Parser[None]:
    left = size
    while left:
        piece = yield left
        take(piece)
        left -= len(piece)
    yield from _exactly(-size % BLOCK)


def _shown(path: bytes) -> str:
    return repr(path[:200].decode(errors="replace"))
