"""Reads what an ELF file needs, without ever running it, and removes its builder's paths."""

import io
import re
import struct
from typing import BinaryIO

import msgspec
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.segments import InterpSegment

from enclave.builder.python import GUEST_PREFIX

MAX_NEEDED = 1024
_SECTION_TABLE = (slice(0x28, 0x30), slice(0x3C, 0x40))  # e_shoff; e_shnum and e_shstrndx


class Linkage(msgspec.Struct, frozen=True):
    """What an ELF file asks of the dynamic loader."""

    loader: str | None
    needed: list[str]
    search_paths: list[str]  # each a list of folders, joined by colons


def read_linkage(file: BinaryIO) -> Linkage | None:
    """Return its linkage, or None for anything but a well-formed x86-64 ELF file."""
    loader, needed, search_paths = None, [], []
    try:
        elf = ELFFile(file)
        if (elf.elfclass, elf["e_machine"]) != (64, "EM_X86_64"):
            return None
        for segment in elf.iter_segments():
            if isinstance(segment, InterpSegment):
                loader = segment.get_interp_name()
            elif isinstance(segment, DynamicSegment):
                for tag in map(vars, segment.iter_tags()):
                    needed += [tag[key] for key in ("needed",) if key in tag]
                    search_paths += [tag[key] for key in ("rpath", "runpath") if key in tag]
    except (ELFError, ConstructError, ValueError, OverflowError, OSError, AssertionError,
            struct.error, LookupError, TypeError, AttributeError, MemoryError):  # fmt: skip
        return None  # pyelftools fails in all these ways on damaged files
    return Linkage(loader, needed[:MAX_NEEDED], search_paths)


def relocate(data: bytes, linkage: Linkage, prefix: str, *, padded: bool) -> bytes:
    """Make a file of the interpreter's installation independent of where that is.

    `padded` says that the installer wrote the prefix into the file, as conda does, so that every
    string which holds it is known to stand alone.
    """
    # Drop what the loader never maps: debug data, which is large and names build folders.
    ends = [s["p_offset"] + s["p_filesz"] for s in ELFFile(io.BytesIO(data)).iter_segments()]
    loaded = bytearray(data[: max(ends, default=len(data))])
    for field in _SECTION_TABLE:
        loaded[field] = bytes(field.stop - field.start)
    data = bytes(loaded)
    for search_path in linkage.search_paths:
        kept = [folder for folder in search_path.split(":") if folder.startswith("$")]
        data = _overwrite(data, search_path, ":".join(kept))
    if not padded:
        return _overwrite(data, prefix, GUEST_PREFIX)
    old, new = prefix.encode(), GUEST_PREFIX.encode()
    return re.sub(
        re.escape(old) + rb"[^\0]*",
        lambda found: found[0].replace(old, new).ljust(len(found[0]), b"\0"),
        data,
    )


def _overwrite(data: bytes, old: str, new: str) -> bytes:
    """Shorten a C string. Its last name stays, for the linker may share it with another string."""
    head, slash, tail = old.encode().rpartition(b"/")
    if len(new.encode()) > len(head):
        return data
    return data.replace(
        head + slash + tail + b"\0", new.encode().ljust(len(head + slash), b"\0") + tail + b"\0"
    )
