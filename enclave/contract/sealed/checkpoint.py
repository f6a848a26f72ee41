"""The files of a checkpoint: one root, and the packs that it names by their SHA-256.

A checkpoint is two tables of records: `entries` by path, and `blocks` by file and place. A pack
holds some records of one table, and never changes. The root says which of them are out of date,
so a new checkpoint is a new root and packs of only what changed.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

import pyrage
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from enclave.contract.sealed.archive import Malformed, NewerFormat, padded
from enclave.contract.sealed.envelope import WrongKey

FORMAT = 1
BLOCK_BYTES = 64 * 1024
PACK_BYTES = 4 * 2**20  # of records, and then one more may follow

BLOCK_KEY = struct.Struct(">QQ")  # the file's number, and the block's in it
ENTRY = struct.Struct(">IQqQ")  # mode, size, mtime in ns and file number. A link's target follows

_RECORD = struct.Struct(">II")  # the lengths of a key and of its value. Zeros are padding
_NONCE = bytes(12)  # each key encrypts one pack

Record = tuple[bytes, bytes]


class Altered(Malformed):
    """A file is not the one that was committed. The text names no file of the agent's."""


class PackRef(NamedTuple):
    """What a root says of a pack."""

    name: str
    key: bytes
    dead: int  # bit n is set if record n is out of date


class Root(NamedTuple):
    """A checkpoint's contents. A hijacked agent may have chosen all of them."""

    folders: Sequence[str]  # by their paths in the manifest
    entries: Sequence[PackRef]
    blocks: Sequence[PackRef]


def record_size(key: bytes, value: bytes) -> int:
    """What a record takes in a pack."""
    return _RECORD.size + len(key) + len(value)


def seal_pack(records: Iterable[Record]) -> tuple[bytes, bytes]:
    """A new key, and the records encrypted under it."""
    plain = bytearray()
    for key, value in records:
        plain += _RECORD.pack(len(key), len(value)) + key
        plain += value
    plain += bytes(padded(len(plain)) - len(plain))
    key = AESGCM.generate_key(256)
    return key, AESGCM(key).encrypt(_NONCE, plain, None)


def open_pack(pack: PackRef, sealed: bytes) -> Iterator[tuple[Record, bool]]:
    """Every record, and whether it is live."""
    require_named(pack.name, sealed)
    try:
        plain, offset = AESGCM(pack.key).decrypt(_NONCE, sealed, None), 0
    except (InvalidTag, ValueError):
        raise Malformed("it has a pack that its key does not open") from None
    dead = reversed(f"{pack.dead:b}")  # a shift for each record would take quadratic time
    while offset + _RECORD.size <= len(plain):
        key_length, value_length = _RECORD.unpack_from(plain, offset)
        if not key_length:
            return
        middle = offset + _RECORD.size + key_length
        offset = middle + value_length
        if offset > len(plain):
            raise Malformed("it has a record that is cut short")
        yield (plain[middle - key_length : middle], plain[middle:offset]), next(dead, "0") == "0"


def seal_root(root: Root, key: str, recipients: Sequence[str]) -> bytes:
    """A line that lists the packs, from which the host learns what to keep, then an age file."""
    packs = [*root.entries, *root.blocks]
    content = {
        "format": FORMAT,
        "folders": root.folders,
        "entries": len(root.entries),  # so many of the packs, from the first
        "packs": [[each.key.hex(), f"{each.dead:x}"] for each in packs],
    }
    plain = json.dumps(content, separators=(",", ":")).encode()
    own = str(pyrage.x25519.Identity.from_str(key).to_public())
    sealed = _encrypt(plain.ljust(padded(len(plain))), [*recipients, own])
    return " ".join(each.name for each in packs).encode() + b"\n" + sealed


def open_root(name: str, sealed: bytes, keys: Sequence[str]) -> Root:
    """Nothing is parsed unless the file has the digest in `name`."""
    require_named(name, sealed)
    names, _, rest = sealed.partition(b"\n")
    plain = _decrypt(rest, keys)
    try:
        content = json.loads(plain)
        if content["format"] > FORMAT:
            raise NewerFormat(f"it has format {content['format']}, and this release reads {FORMAT}")
        packs = [
            PackRef(named, bytes.fromhex(key), int(dead, 16))
            for named, (key, dead) in zip(names.decode().split(), content["packs"], strict=True)
        ]
        if len({pack.name for pack in packs}) < len(packs):
            raise Malformed("it names a pack twice")
        folders = [os.fsdecode(os.fsencode(path)) for path in content["folders"]]
        return Root(folders, packs[: content["entries"]], packs[content["entries"] :])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Malformed("its root is damaged") from None


def seal_key(key: str, lease: str, recipients: Sequence[str]) -> bytes:
    """A root's key, for the owner. The broker keeps this."""
    return _encrypt(f"{lease} {key}".encode(), recipients)


def open_key(sealed: bytes, lease: str, keys: Sequence[str]) -> str:
    """The owner hands the key to a run, so it must not be one that was copied from another."""
    named, _, key = _decrypt(sealed, keys).decode(errors="replace").partition(" ")
    if named != lease:
        raise Malformed("its key was sealed by another run")
    return key


def _encrypt(plain: bytes, recipients: Sequence[str]) -> bytes:
    readers = [pyrage.x25519.Recipient.from_str(each) for each in recipients]
    return bytes(pyrage.encrypt(plain, readers))


def _decrypt(sealed: bytes, keys: Sequence[str]) -> bytes:
    try:
        return bytes(pyrage.decrypt(sealed, [pyrage.x25519.Identity.from_str(key) for key in keys]))
    except (pyrage.DecryptError, pyrage.IdentityError):
        raise WrongKey("it was sealed for another key") from None


def require_named(name: str, sealed: bytes) -> None:
    """Refuse a file that lacks the SHA-256 at the end of its name."""
    if sha256(sealed).hexdigest() != name.partition("-")[2]:
        raise Altered(f"its file {name} was altered or cut short")
