"""What /proc shows of a stopped process. Paths are the jail's. Anything can raise OSError."""

import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from attest.base.files import opened
from enclave.jail.libc import system_call
from enclave.jail.sampling import read_maps

CURRENT_FOLDER = -100
_PATH_MAX = 4096
_IN_ROOT = 0x10  # RESOLVE_IN_ROOT, so that no link of the agent's leads the runner out of the jail
_REGION = re.compile(rb"(?m)^(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) *(.*)$")


class OpenFile(NamedTuple):
    """What a descriptor stands for."""

    link: str  # the descriptor, in /proc
    path: str  # or a kind and a number, such as pipe:[7]
    inode: int
    mode: int
    size: int

    @property
    def key(self) -> tuple[str, int]:
        return self.path, self.inode

    @property
    def offset(self) -> int:
        """Where a write would begin."""
        fields = Path(self.link.replace("/fd/", "/fdinfo/")).read_bytes().split()
        return self.size if int(fields[3], 8) & os.O_APPEND else int(fields[1])

    @property
    def protocol(self) -> bytes:
        """Empty unless it is a socket."""
        return os.getxattr(self.link, "system.sockprotoname") if stat.S_ISSOCK(self.mode) else b""

    @property
    def is_unix_socket(self) -> bool:
        return self.protocol.startswith(b"UNIX")


class Region(NamedTuple):
    """A line of a process's memory map."""

    address: int
    length: int
    access: str  # such as rw-s
    offset: int
    inode: int
    path: str


def as_int(argument: int) -> int:
    """The kernel ignores the upper half of an `int`."""
    return int.from_bytes((argument & 0xFFFFFFFF).to_bytes(4), signed=True)


def open_file(thread: int, descriptor: int) -> OpenFile:
    """What a call's argument stands for."""
    link = f"/proc/{thread}/fd/{as_int(descriptor)}"
    found = os.stat(link)
    return OpenFile(link, os.readlink(link), found.st_ino, found.st_mode, found.st_size)


def open_files(process: int) -> Iterator[OpenFile]:
    """One for each descriptor."""
    for name in os.listdir(f"/proc/{process}/fd"):
        with suppress(FileNotFoundError):  # another thread has closed it
            yield open_file(process, int(name))


def regions(process: int) -> Iterator[Region]:
    """All that it has mapped."""
    for found in _REGION.finditer(read_maps(f"/proc/{process}")):
        start, end, access, offset, inode, path = map(os.fsdecode, found.groups())
        address = int(start, 16)
        yield Region(address, int(end, 16) - address, access, int(offset, 16), int(inode), path)


def status(process: int, field: str) -> int:
    """A number from its status, or 0. Sizes are in KiB."""
    text = Path(f"/proc/{process}/status").read_bytes()
    found = re.search(rb"(?m)^%b:\s+(\d+)" % field.encode(), text)
    return int(found[1]) if found else 0


def read_memory(thread: int, address: int, length: int) -> bytes:
    """Fewer bytes come if its mapping ends first."""
    with opened(f"/proc/{thread}/mem", os.O_RDONLY) as memory:
        return os.pread(memory, length, address)


def read_path(thread: int, address: int) -> str:
    """A path as the thread spelt it."""
    return os.fsdecode(read_memory(thread, address, _PATH_MAX).partition(b"\0")[0])


@contextmanager
def followed(thread: int, path: str, folder: int = CURRENT_FOLDER) -> Iterator[str]:
    """Follow a path as the thread would. Yield a link to what it names, which stays unopened."""
    if not path.startswith("/"):
        start = "cwd" if folder == CURRENT_FOLDER else f"fd/{folder}"
        path = f"{os.readlink(f'/proc/{thread}/{start}')}/{path}"
    how = struct.pack("<3Q", os.O_PATH | os.O_CLOEXEC, 0, _IN_ROOT)
    with opened(f"/proc/{thread}/root", os.O_PATH) as root:
        descriptor = system_call("openat2", root, os.fsencode(path), how, len(how))
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def place_of(thread: int, address: int, folder: int = CURRENT_FOLDER) -> str:
    """The plain form of a call's path, whose last part need not exist and is not followed."""
    way, name = os.path.split(read_path(thread, address).rstrip("/"))
    with followed(thread, way or ".", folder) as link:
        return os.path.join(os.readlink(link), name)
