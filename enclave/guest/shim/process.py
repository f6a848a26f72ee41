"""One of the agent's processes as the supervisor knows it, and what it holds open."""

import errno
import os
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from enclave.guest.shim.differences import Refused
from enclave.guest.shim.nodes import Node, fail
from enclave.guest.shim.tree import Tree

Reply = int | bytes | tuple[int, int, bytes] | None  # a result, an answer, or both with an extra

_numbers = count(1)
# Children whose end nothing would explain: none has exited, been signalled or been waited for.
unexplained: "set[Process]" = set()


class Kept:
    """What the supervisor keeps for the processes that hold it, such as an open file."""

    is_inherited = True

    def __init__(self, node: Node, flags: int) -> None:
        self.node, self.flags = node, flags
        self.number, self.holders = next(_numbers), 0

    def status(self) -> bytes:
        return self.node.status()

    def inherit(self, parent: "Process", child: "Process") -> None:
        """`child` now holds it too."""

    def release(self, process: "Process") -> None:
        """`process` holds it no longer."""

    def close(self) -> None:
        """No process holds it any longer."""


def note_signal(pid: int) -> None:
    """The agent signals that process, or below 1 a group, which may hold any of them."""
    unexplained.difference_update([each for each in unexplained if pid < 1 or each.pid == pid])


_K = TypeVar("_K", bound=Kept)


class Process:
    """`tell` puts a refusal on the run's stderr."""

    def __init__(self, tree: Tree, tell: Callable[[Refused], None]) -> None:
        self.tree, self.tell = tree, tell
        self.number, self.pid = next(_numbers), 0
        self.is_connected = True
        self.has_left = False  # it said that it exits
        self.is_ending = False  # what it still holds is being released for it
        self.held: dict[int, Kept] = {}
        self.children: dict[int, Process] = {}  # by number, until it has waited for them
        self.awaits: object = None  # the owner of a lock for which it waits
        # For `mappings.py`: changes that it has sent, and those that it has yet to fetch.
        self.published: list[Callable[[], None]] = []
        self.fetching: list[tuple[int, int, bytes]] = []
        self.is_stale = False

    def fork(self) -> "Process":
        child = Process(self.tree, self.tell)
        for kept in self.held.values():
            if kept.is_inherited:
                child.keep(kept)
                kept.inherit(self, child)
        self.children[child.number] = child
        unexplained.add(child)
        return child

    def keep(self, kept: Kept) -> int:
        self.held[kept.number] = kept
        kept.holders += 1
        return kept.number

    def get(self, number: int, kind: type[_K], otherwise: int = errno.EINVAL) -> _K:
        kept = self.held.get(number) or fail(errno.EBADF)  # another thread has just closed it
        return kept if isinstance(kept, kind) else fail(otherwise)

    def release(self, number: int) -> None:
        kept = self.held.pop(number, None) or fail(errno.EBADF)
        kept.holders -= 1
        if kept.node.locks and not kept.flags & os.O_PATH:  # as on Linux, any close unlocks
            gone = (self,) if kept.holders else (self, kept)
            kept.node.locks[:] = [lock for lock in kept.node.locks if lock.owner not in gone]
        kept.release(self)
        if not kept.holders:
            kept.close()
