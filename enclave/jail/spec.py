"""What to confine, and how it ended."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from enclave.config import Limits

LimitName = Literal["memory", "cpus", "processes", "open_files", "time"]


class Mount(msgspec.Struct, frozen=True):
    """A file or folder of the host, as the program sees it."""

    source: Path
    target: str
    writable: bool = False
    device: bool = False  # device nodes in it work
    # No agent can ever write to the source or above it, as with the runner's own files. So links
    # in its path are followed, and it is not searched for unix sockets.
    trusted: bool = False
    # The source is a service's unix socket. Each connection goes to whatever has that path by then.
    service: bool = False


class Listen(msgspec.Struct, frozen=True):
    """An address in the jail's network namespace at which the runner answers."""

    address: str
    port: int
    udp: bool = False
    inherited: bool = False  # the program answers there instead, and starts with the socket open


class Enclaves(msgspec.Struct, frozen=True, kw_only=True):
    """Says that each process is an enclave, whose memory no control group counts."""

    size: int  # of each, in bytes
    most: int  # at once; one more ends the run, as its `memory` limit
    ending_seconds: float = 0.1  # for which one that is about to end may overlap with the next
    spare_threads: int = 0  # added to the `processes` limit, which counts Gramine's own too
    # Without SGX, the jail keeps each process to what the processor would have allowed it.
    address_space: int | None = None
    threads: int | None = None
    stack: int | None = None  # bytes, of each thread


class JailSpec(msgspec.Struct, frozen=True):
    """A program, and all that it may see and use."""

    argv: Sequence[str]  # the first is the program's path in the jail
    env: Mapping[str, str] = {}
    cwd: str = "/"
    mounts: Sequence[Mount] = ()
    limits: Limits = Limits()
    defaults: Limits = Limits()  # for those that `limits` leaves out, where they can be enforced
    enclaves: Enclaves | None = None
    files: Mapping[str, bytes] = {}  # read-only, by their path in the jail
    in_memory: Sequence[str] = ()  # more scratch folders, as large as the limits allow
    listeners: Sequence[Listen] = ()
    stdin: int | None = None  # descriptors, which stay the caller's; None is /dev/null
    stdout: int | None = None
    stderr: int | None = None
    waive: frozenset[str] = frozenset()  # limits that may go unenforced on this machine
    grace: float = 2.0  # seconds from the time limit's SIGTERM to its SIGKILL
    hold_clock: bool = False  # the time limit waits for `Jail.start_clock()`


class Usage(msgspec.Struct, frozen=True):
    """What the whole tree used. None means that nothing counted it."""

    wall_seconds: float
    cpu_seconds: float | None = None
    peak_memory: int | None = None  # bytes; without a memory limit, of the largest process
    peak_processes: int | None = None  # threads count too
    refused_forks: int | None = None


class Exit(msgspec.Struct, frozen=True):
    """How a jail ended, and the limit that ended it, if one did."""

    code: int  # 128 + n after signal n
    signalled: bool
    limit: LimitName | None
    usage: Usage
    by_enclaves: bool = False  # `limit` was reached by their number, or by the threads of one
