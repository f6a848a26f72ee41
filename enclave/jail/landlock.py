"""Landlock: a second barrier around files, and the only complete one around unix sockets.

A process under Landlock cannot mount, so the rules cannot come before bubblewrap. The runner adds
them once the jail's folders exist, and the program's process takes them on just before its exec.
"""

import errno
import fcntl
import functools
import os
import stat
import struct
from collections.abc import Iterable

from attest.base.files import opened
from enclave.jail.libc import system_call
from enclave.jail.spec import Mount

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE = 1 << 14
_REACH_SOCKET = 1 << 16  # applies only to sockets that were bound outside the jail
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_READ = _EXECUTE | _READ_FILE | _READ_FOLDER
_BASIC = (1 << 14) - 1  # every right of version 2
_WRITE = (_BASIC | _TRUNCATE) & ~_MAKE_DEVICES
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _REACH_SOCKET


@functools.cache
def version() -> int:
    """The kernel's Landlock ABI, or 0. Version 1 counts as 0, as it forbids moving files."""
    try:
        found = system_call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0
    return found if found > 1 else 0


def guards_sockets() -> bool:
    """Whether Landlock can keep a jail from the host's unix sockets."""
    return version() >= 9


def create_ruleset() -> int:
    """The descriptor of a ruleset that allows nothing yet."""
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if version() >= 6 else 0
    attributes = struct.pack("<3Q", _handled(), 0, scopes)
    return system_call("landlock_create_ruleset", attributes, len(attributes), 0)


def add_rules(
    ruleset: int, root: int, mounts: Iterable[Mount], scratch: Iterable[str], stdio: Iterable[int]
) -> None:
    """Allow reading below `root`, and writing only where a mount is meant for it."""
    rights = {"/": _READ, "/dev": _WRITE_FILE, **dict.fromkeys(scratch, _WRITE)}
    for mount in mounts:
        rights[mount.target] = (
            (_WRITE if mount.writable else _READ)
            | (_WRITE_FILE if mount.device else 0)
            # Never on a folder, whose rights would pass to the mounts below it.
            | (_REACH_SOCKET if mount.trusted and mount.source.is_socket() else 0)
        )
    for path, allowed in rights.items():
        with opened(f".{path}", os.O_PATH | os.O_NOFOLLOW, root) as descriptor:
            _allow(ruleset, descriptor, allowed)
    # Let `/dev/stdout` and its like open, but only in the direction that they are open now.
    for descriptor in stdio:
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        reading = _READ_FILE if mode != os.O_WRONLY else 0
        writing = _WRITE_FILE | _TRUNCATE if mode != os.O_RDONLY else 0
        try:
            _allow(ruleset, descriptor, reading | writing)
        except OSError as error:
            if error.errno != errno.EBADFD:  # a pipe or the like, which Landlock does not govern
                raise


def _allow(ruleset: int, descriptor: int, rights: int) -> None:
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _FOR_FILES
    beneath = struct.pack("<Qi", rights & _handled(), descriptor)
    system_call("landlock_add_rule", ruleset, 1, beneath, 0)


def _handled() -> int:
    return (
        _BASIC | (_TRUNCATE if version() >= 3 else 0) | (_REACH_SOCKET if guards_sockets() else 0)
    )
