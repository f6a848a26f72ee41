"""The age encryption around an archive.

Each file has two recipients: the owner, and a key made for this file alone. The label holds that
key, so the owner can read it out and give it to an enclave, where it opens nothing else.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from hashlib import sha256
from typing import Any

import pyrage

from enclave.contract.sealed import AGE, archive
from enclave.contract.sealed.archive import Label, Malformed
from enclave.contract.sealed.unpacking import Unpacker

_BUFFER = 256 * 1024
_MAX_HEADER_BYTES = 64 * 1024

Write = Callable[[bytes], object]


class WrongKey(Malformed):
    """None of the keys opens the file."""


class Hashed:
    """A file's pieces, hashed as they pass, so that what is checked is what was used."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._digest = pieces, sha256()

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            self._digest.update(piece)
            yield piece

    def digest(self) -> str:
        """Of the whole file: this reads the rest."""
        for _ in self:
            pass
        return self._digest.hexdigest()


def new_key() -> str:
    """A fresh age secret key."""
    return str(pyrage.x25519.Identity.generate())


def is_recipient(text: str) -> bool:
    """Whether `text` is an age public key."""
    try:
        pyrage.x25519.Recipient.from_str(text)
    except pyrage.RecipientError:
        return False
    return True


def seal(label: Label, members: Iterable[bytes], recipients: Sequence[str], write: Write) -> None:
    """Pack and encrypt an archive, for `recipients` and for the key in its label."""
    readers = [pyrage.x25519.Recipient.from_str(each) for each in recipients]
    readers.append(pyrage.x25519.Identity.from_str(label["key"]).to_public())
    _stream(pyrage.encrypt_io, archive.pack(label, members), write, readers)


def unseal(sealed: Iterable[bytes], keys: Sequence[str], unpacker: Unpacker) -> None:
    """Reads `sealed` to its end. If this raises, whatever was unpacked must be thrown away."""
    with closing(unpacker):
        try:
            identities = [pyrage.x25519.Identity.from_str(key) for key in keys]
            _stream(pyrage.decrypt_io, _with_short_header(sealed), unpacker.write, identities)
        except _LibraryError as error:
            if "no matching keys" in str(error).lower():
                raise WrongKey("it was sealed for another key") from None
            raise Malformed("it was altered or cut short") from None
        unpacker.finish()


def _with_short_header(sealed: Iterable[bytes]) -> Iterator[bytes]:
    """The library would read a header of any length, and try every recipient in it."""
    pieces, start = iter(sealed), b""
    while len(start) < _MAX_HEADER_BYTES and (piece := next(pieces, b"")):
        start += piece
    if not start.startswith(AGE):
        raise Malformed("it is not a binary age file")
    if start.find(b"\n--- ", 0, _MAX_HEADER_BYTES) < 0:
        raise Malformed("its header is cut short or too long")
    yield start
    yield from pieces


class _LibraryError(Exception):
    """age refused the data, and neither end of the stream failed."""


def _stream(cipher: Any, pieces: Iterator[bytes], write: Write, keys: list[Any]) -> None:
    ends = _Ends(pieces, write)
    try:
        # Buffered, because the library asks for 8 KiB at a time.
        cipher(io.BufferedReader(ends, _BUFFER), ends, keys)
    except (OSError, pyrage.EncryptError, pyrage.DecryptError) as error:
        ends.failure = ends.failure or _LibraryError(str(error))
    if ends.failure:
        raise ends.failure


class _Ends(io.RawIOBase):
    """Keeps what either end raises: the library rewords it, and drops its last write's error."""

    def __init__(self, pieces: Iterator[bytes], write: Write) -> None:
        self._pieces, self._write = pieces, write
        self._rest = memoryview(b"")
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(self._guarded(next, self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def write(self, data: Any) -> int:
        self._guarded(self._write, data)
        return len(data)

    def _guarded(self, call: Callable[..., Any], *arguments: object) -> Any:
        if self.failure is None:
            try:
                return call(*arguments)
            except BaseException as error:  # noqa: BLE001 (raised again by `_stream`)
                self.failure = error
        raise OSError("stopped")
