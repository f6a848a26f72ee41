"""Compiles the rules of `syscalls.py` with libseccomp."""

import ctypes
import errno
import functools
import os

from attest.errors import Unavailable
from enclave.jail.syscalls import Rule, rules

_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_OTHER_ARCHITECTURES = 2  # the attribute that says what 32-bit and x32 calls get
_MASKED_EQUAL = 7
_LAYOUT, _BINARY_TREE = 8, 2


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def compile_filter(*, pinned: bool) -> bytes:
    """A BPF program for x86-64. It refuses with errors and never kills, as Gramine needs."""
    library = _load()
    context = ctypes.c_void_p(library.seccomp_init(_ERRNO | errno.ENOSYS))
    try:
        _check(library.seccomp_attr_set(context, _OTHER_ARCHITECTURES, _ERRNO | errno.ENOSYS))
        _check(library.seccomp_attr_set(context, _LAYOUT, _BINARY_TREE))
        for rule in rules(pinned=pinned):
            _add(library, context, rule)
        with open(os.memfd_create("seccomp"), "rb") as exported:
            _check(library.seccomp_export_bpf(context, exported.fileno()))
            exported.seek(0)
            return exported.read()
    finally:
        library.seccomp_release(context)


def _add(library: ctypes.CDLL, context: ctypes.c_void_p, rule: Rule) -> None:
    number = library.seccomp_syscall_resolve_name(rule.name.encode())
    if number < 0:
        return  # newer than this libseccomp, so it stays denied
    where = [_Comparison(index, _MASKED_EQUAL, mask, value) for index, mask, value in rule.where]
    action = _ERRNO | rule.error if rule.error else _ALLOW
    array = (_Comparison * len(where))(*where)
    _check(library.seccomp_rule_add_array(context, action, number, len(where), array))


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Unavailable(
            "libseccomp is not installed, so the jail cannot filter system calls.",
            "Install it: sudo apt-get install libseccomp2",
        ) from None
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise Unavailable(
            f"libseccomp could not build the jail's filter: {os.strerror(-result)}.",
            "Install libseccomp 2.5 or later.",
        )
