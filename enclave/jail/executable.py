"""Turns a list of system calls into a static x86-64 executable.

Some work can only be done inside the jail, before the program starts (see `init.py`). The jail
holds no interpreter of ours, a second one would cost more than the rest of the launch, and a wheel
cannot count on a compiler. So the executable is always the same short loop, `CODE`, and a table.
"""

import struct

import msgspec

_BASE = 0x400000
_CODE_AT = _BASE + 0x100
_DATA_AT = _BASE + 0x1000  # the first word points to the first step, the second names a descriptor
_DISCARD_AT = _DATA_AT + 16
_NEVER = -(2**63)

# A step: the call's number, six arguments, where to keep the result, a result to look for,
# the step that follows that result, and the step that follows any other success.
_STEP = struct.Struct("<11q")
FAILURE = struct.Struct("<2q")  # the address of the step that failed, and minus its errno

# A test assembles the right-hand column and compares it with the left.
CODE = (
    ("48 8b 1c 25 00 10 40 00", "mov rbx, [0x401000]"),
    ("48 8b 03", "step: mov rax, [rbx]"),
    ("48 8b 7b 08", "mov rdi, [rbx + 8]"),
    ("48 8b 73 10", "mov rsi, [rbx + 16]"),
    ("48 8b 53 18", "mov rdx, [rbx + 24]"),
    ("4c 8b 53 20", "mov r10, [rbx + 32]"),
    ("4c 8b 43 28", "mov r8, [rbx + 40]"),
    ("4c 8b 4b 30", "mov r9, [rbx + 48]"),
    ("0f 05", "syscall"),
    ("48 8b 4b 38", "mov rcx, [rbx + 56]"),
    ("89 01", "mov [rcx], eax"),
    ("48 3b 43 40", "cmp rax, [rbx + 64]"),
    ("75 06", "jne other"),
    ("48 8b 5b 48", "mov rbx, [rbx + 72]"),
    ("eb d1", "jmp step"),
    ("48 85 c0", "other: test rax, rax"),
    ("78 06", "js failed"),
    ("48 8b 5b 50", "mov rbx, [rbx + 80]"),
    ("eb c6", "jmp step"),
    ("50", "failed: push rax"),
    ("53", "push rbx"),
    ("8b 3c 25 08 10 40 00", "mov edi, [0x401008]"),
    ("48 89 e6", "mov rsi, rsp"),
    ("ba 10 00 00 00", "mov edx, 16"),
    ("b8 01 00 00 00", "mov eax, 1"),  # write
    ("0f 05", "syscall"),
    ("bf 7d 00 00 00", "quit: mov edi, 125"),
    ("b8 e7 00 00 00", "mov eax, 231"),  # exit_group
    ("0f 05", "syscall"),
)
_MACHINE_CODE = bytes.fromhex(" ".join(encoded for encoded, _ in CODE))
QUIT = _CODE_AT + len(_MACHINE_CODE) - 12  # the address of `quit`, which serves as a signal handler
RESTART = _CODE_AT  # as a signal handler, it goes back to the first step

_NUMBERS = {
    "read": 0,
    "write": 1,
    "open": 2,
    "close": 3,
    "rt_sigaction": 13,
    "rt_sigprocmask": 14,
    "access": 21,
    "dup2": 33,
    "socket": 41,
    "sendmsg": 46,
    "fork": 57,
    "execve": 59,
    "wait4": 61,
    "kill": 62,
    "fcntl": 72,
    "chdir": 80,
    "umask": 95,
    "getrusage": 98,
    "prctl": 157,
    "exit_group": 231,
    "close_range": 436,
    "landlock_restrict_self": 446,
}


class _Step(msgspec.Struct, frozen=True):
    name: str
    arguments: tuple[int, ...]
    keep: int
    on: tuple[int, str] | None
    then: str | None
    about: str


class Script:
    """Steps run in order. The first to fail writes a `FAILURE` to `report_to`, and exits."""

    def __init__(self, report_to: int) -> None:
        self._data = bytearray(struct.pack("<3q", 0, report_to, 0))
        self._steps: list[_Step] = []
        self._labels: dict[str, int] = {}

    def place(self, data: bytes) -> int:
        """Put `data` in the executable's memory, with a NUL after it, and return its address."""
        address = _DATA_AT + len(self._data)
        self._data += data + bytes(8 - len(data) % 8)
        return address

    def label(self, name: str) -> None:
        self._labels[name] = len(self._steps)

    def call(
        self,
        name: str,
        *arguments: int | bytes,
        keep: int = _DISCARD_AT,
        on: tuple[int, str] | None = None,
        then: str | None = None,
        about: str = "",
    ) -> None:
        """Add a step, which stores its 32-bit result at the address `keep`.

        `on` pairs a result with the label to go to. Any other success goes to `then`, or onwards.
        """
        words = tuple(self.place(each) if isinstance(each, bytes) else each for each in arguments)
        self._steps.append(_Step(name, words, keep, on, then, about))

    def failure(self, report: bytes) -> tuple[str, str, int]:
        """The system call that a `FAILURE` blames, what it was about, and its errno."""
        address, result = FAILURE.unpack(report)
        step = self._steps[(address - self._address(0)) // _STEP.size]
        return step.name, step.about, -result

    def link(self) -> bytes:
        data = bytearray(self._data)
        struct.pack_into("<q", data, 0, self._address(0))
        for index, step in enumerate(self._steps):
            result, target = (step.on[0], self._labels[step.on[1]]) if step.on else (_NEVER, 0)
            following = self._labels[step.then] if step.then else index + 1
            data += _STEP.pack(
                _NUMBERS[step.name],
                *step.arguments,
                *[0] * (6 - len(step.arguments)),
                step.keep,
                result,
                self._address(target),
                self._address(following),
            )
        text = _elf_headers(len(data)).ljust(_CODE_AT - _BASE, b"\0") + _MACHINE_CODE
        return text.ljust(_DATA_AT - _BASE, b"\0") + data

    def _address(self, index: int) -> int:
        return _DATA_AT + len(self._data) + index * _STEP.size


def _elf_headers(data_size: int) -> bytes:
    """One segment to execute, one to write to, and a stack that cannot be executed."""
    load, stack, read_execute, read_write, page = 1, 0x6474E551, 5, 6, _DATA_AT - _BASE
    segments = (
        (load, read_execute, 0, _BASE, _BASE, page, page, page),
        (load, read_write, page, _DATA_AT, _DATA_AT, data_size, data_size, page),
        (stack, read_write, 0, 0, 0, 0, 0, 16),
    )
    identity, executable, x86_64 = b"\x7fELF\x02\x01\x01", 2, 62
    header = struct.pack(
        "<16sHHIQQQIHHH6x", identity, executable, x86_64, 1, _CODE_AT, 64, 0, 0, 64, 56, 3
    )
    return header + b"".join(struct.pack("<II6Q", *segment) for segment in segments)
