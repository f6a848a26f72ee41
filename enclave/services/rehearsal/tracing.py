"""Stops a tree of processes at chosen system calls, by ptrace and a seccomp filter.

A seccomp listener would be less code, but a signal interrupts the wait for its answer, so `fork`
or a file's `write` could fail with EINTR. It also never sees a call's result.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from attest.base.files import opened

_CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _TO_NEXT_CALL = 7, 12, 13, 24
_GET_MESSAGE, _SEIZE, _INTERRUPT, _LISTEN = 0x4201, 0x4206, 0x4207, 0x4208
_FORKED, _VFORKED, _CLONED, _EXECUTED, _EXITING, _FILTERED, _STOPPED = 1, 2, 3, 4, 6, 7, 128
_EVENTS = (_FORKED, _VFORKED, _CLONED, _EXECUTED, _EXITING, _FILTERED)
# Also mark the stops at a call, and kill every process if the tracer goes.
_OPTIONS = sum(1 << event for event in _EVENTS) | 1 | 1 << 20
_AT_CALL = signal.SIGTRAP | 0x80
_OF_THIS_THREAD = 0x60000000  # __WALL and __WNOTHREAD, so the runner's children are left alone

# Places in `struct user_regs_struct`.
_Registers = ctypes.c_long * 27
_ARGUMENTS, _RESULT, _NUMBER, _INSTRUCTION, _STACK = (14, 13, 12, 7, 9, 8), 10, 15, 16, 19
_SYSCALL_BYTES, _RED_ZONE = 2, 128
_SECCOMP, _SET_FILTER = 317, 1

_libc = ctypes.CDLL(None, use_errno=True)


class Call(NamedTuple):
    """A system call that has yet to be made. Ids are as the host sees them."""

    process: int
    thread: int
    number: int
    arguments: tuple[int, ...]
    address: int  # of the code that makes it


class Substitute(NamedTuple):
    """Points one of a call's arguments at other data. `make` is given the address of that."""

    argument: int
    length: int
    make: Callable[[int], bytes]


# Nothing lets a call go on, and an errno fails it. A function is given the call's result.
Verdict = int | Substitute | Callable[[int], None] | None
Injected = tuple[int, ...]  # a call's number and arguments


class Observer(Protocol):
    """Each method runs in the tracer's thread, while the thread that it is about is stopped."""

    def calling(self, call: Call) -> Verdict: ...
    def executed(self, process: int) -> None: ...
    def ended(self, process: int) -> None: ...

    def ending(self, process: int, signalled: int) -> None:
        """It still has its memory. `signalled` is the signal that ends it, or 0."""

    def forked(self, parent: int, child: int, *, shares_memory: bool) -> Sequence[Injected]:
        """Return the calls that the child must make before any of its own."""


class Tracer:
    """Use it from one thread, which the kernel takes for the tracer. `code` is a BPF program."""

    def __init__(self, pid: int, code: bytes, observer: Observer) -> None:
        self._observer = observer
        self._process_of = {pid: pid}  # by thread
        self._unannounced: set[int] = set()  # new threads, held until their parent's event
        # Each is advanced whenever its thread enters or leaves a call.
        self._steps = {pid: _load_filter(pid, code)}
        _ptrace(_SEIZE, pid, _OPTIONS)
        _ptrace(_INTERRUPT, pid)
        while pid in self._steps:
            self._handle_one()

    def run(self) -> None:
        """Return once every process has ended."""
        with suppress(ChildProcessError):
            while True:
                self._handle_one()

    def _handle_one(self) -> None:
        thread, status = os.waitpid(-1, _OF_THIS_THREAD)
        with suppress(ProcessLookupError):  # it has been killed, which the next wait will tell
            if not os.WIFSTOPPED(status):
                self._forget(thread)
            elif thread not in self._process_of and status >> 16 == _STOPPED:
                self._unannounced.add(thread)
            else:
                self._stopped(thread, status >> 16, os.WSTOPSIG(status))

    def _forget(self, thread: int) -> None:
        self._steps.pop(thread, None)
        self._unannounced.discard(thread)
        if self._process_of.pop(thread, None) == thread:
            self._observer.ended(thread)
            while self._unannounced:  # a parent that is killed as it forks has no event
                orphan = self._unannounced.pop()
                self._process_of[orphan] = orphan
                self._resume(orphan)

    def _stopped(self, thread: int, event: int, number: int) -> None:
        process = self._process_of.get(thread, thread)
        if event == _STOPPED and number != signal.SIGTRAP:  # by job control
            return _ptrace(_LISTEN, thread)
        if event == _FILTERED:
            self._judge(process, thread)
        elif event in (_FORKED, _VFORKED, _CLONED):
            self._announce(process, _message(thread), event)
        elif event == _EXECUTED:
            if (former := _message(thread)) != thread:
                self._process_of.pop(former, None)
            self._steps.pop(thread, None)
            self._observer.executed(process)
        elif event == _EXITING and thread == process:
            self._observer.ending(process, os.WTERMSIG(_message(thread)))
        elif number == _AT_CALL and not next(self._steps[thread], False):
            del self._steps[thread]
        return self._resume(thread, 0 if event or number == _AT_CALL else number)

    def _resume(self, thread: int, number: int = 0) -> None:
        with suppress(ProcessLookupError):
            _ptrace(_TO_NEXT_CALL if thread in self._steps else _CONTINUE, thread, number)

    def _judge(self, process: int, thread: int) -> None:
        now = _registers(thread)
        arguments = tuple(now[place] for place in _ARGUMENTS)
        verdict = self._observer.calling(
            Call(process, thread, now[_NUMBER], arguments, now[_INSTRUCTION])
        )
        if callable(verdict):
            self._steps[thread] = _pass_result(thread, verdict)
        elif isinstance(verdict, Substitute):
            with suppress(OSError):  # its stack has no room
                now[_ARGUMENTS[verdict.argument]] = _push(thread, verdict.length, verdict.make)
                _ptrace(_SET_REGISTERS, thread, now)
        elif verdict:
            now[_NUMBER], now[_RESULT] = -1, -verdict
            _ptrace(_SET_REGISTERS, thread, now)

    def _announce(self, parent: int, new: int, event: int) -> None:
        is_thread = event == _CLONED and os.path.exists(f"/proc/{parent}/task/{new}")
        is_running = new in self._process_of
        self._process_of[new] = parent if is_thread else new
        if not is_thread:
            calls = self._observer.forked(parent, new, shares_memory=event != _FORKED)
            if calls and not is_running:
                self._steps[new] = _inject(new, calls)
        if new in self._unannounced:
            self._unannounced.remove(new)
            self._resume(new)


def _pass_result(thread: int, take: Callable[[int], None]) -> Iterator[bool]:
    take(_registers(thread)[_RESULT])
    yield False


def _inject(thread: int, calls: Sequence[Injected]) -> Iterator[bool]:
    """The thread is entering a call. Make each of these in its place, and then start it again."""
    for left, (number, *arguments) in enumerate(calls, 1 - len(calls)):
        own, ours = _registers(thread), _registers(thread)
        for place, value in zip((_NUMBER, *_ARGUMENTS), (number, *arguments), strict=False):
            ours[place] = value
        _ptrace(_SET_REGISTERS, thread, ours)
        yield True
        if error := -_registers(thread)[_RESULT]:
            raise OSError(error, os.strerror(error))
        own[_RESULT], own[_INSTRUCTION] = own[_NUMBER], own[_INSTRUCTION] - _SYSCALL_BYTES
        _ptrace(_SET_REGISTERS, thread, own)
        yield bool(left)


def _load_filter(thread: int, code: bytes) -> Iterator[bool]:
    """Only the agent's own process gets the filter, so the guest's supervisor is not slowed."""
    head = struct.Struct("<H6xQ")
    length = head.size + len(code)
    at = _push(thread, length, lambda at: head.pack(len(code) // 8, at + head.size) + code)
    yield from _inject(thread, [(_SECCOMP, _SET_FILTER, 0, at)])


def _push(thread: int, length: int, make: Callable[[int], bytes]) -> int:
    """Put data in the unused part of the thread's stack, and return its address."""
    at: int = (_registers(thread)[_STACK] - _RED_ZONE - length) & -8
    with opened(f"/proc/{thread}/mem", os.O_WRONLY) as memory:
        os.pwrite(memory, make(at), at)
    return at


def _registers(thread: int) -> "ctypes.Array[ctypes.c_long]":
    _ptrace(_GET_REGISTERS, thread, registers := _Registers())
    return registers


def _message(thread: int) -> int:
    _ptrace(_GET_MESSAGE, thread, message := (ctypes.c_long * 1)())
    return int(message[0])


def _ptrace(request: int, thread: int, data: "int | ctypes.Array[ctypes.c_long]" = 0) -> None:
    if _libc.ptrace(request, thread, None, ctypes.c_long(data) if isinstance(data, int) else data):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
