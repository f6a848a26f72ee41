"""Notes each system call that a learning run is held at, and prepares for it if need be."""

import asyncio
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

from attest.base.net.hosts import as_address
from attest.base.net.public import is_public
from attest.errors import Problem
from enclave.base.tasks import Tasks
from enclave.builder.machine.search import on_path
from enclave.events.report import one_line
from enclave.jail.spec import Listen
from enclave.learn.network import LearningGateway
from enclave.learn.observations import Observations
from enclave.learn.system_calls import Call, Dial, Listener, PathUse
from enclave.learn.tree import Tree

_PROGRAM = re.compile(r"(?:/usr)?/bin/([A-Za-z0-9][\w.+-]{0,63})", re.ASCII)
_CALLS_PER_TURN = 64
_LISTENING = "0A"


class Observer:
    """`root` is a descriptor of the jail's root, and `sockets` are from its network namespace."""

    def __init__(
        self,
        seen: Observations,
        tree: Tree,
        gateway: LearningGateway,
        root: int,
        sockets: list[socket.socket],
    ) -> None:
        self._seen, self._tree, self._gateway, self._root = seen, tree, gateway, root
        self._routing, *self._spares = sockets
        self._refused: set[tuple[str, int]] = set()
        self._own_ports: set[int] = set()
        self._programs: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    async def watch(self, listener: Listener) -> None:
        """Answer until cancelled, or until every process has ended."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(listener.descriptor, ready.set)
        try:
            with suppress(EOFError):
                while await ready.wait():
                    ready.clear()
                    for _ in range(_CALLS_PER_TURN):
                        if not (call := listener.receive()):
                            break
                        self._answer(listener, call)
        finally:
            loop.remove_reader(listener.descriptor)
            self._conclude()
            await self._tasks.cancel()

    def _answer(self, listener: Listener, call: Call) -> None:
        adding = None
        try:
            for use in call.uses():
                if isinstance(use, Dial):
                    self._dial(use, call.thread)
                else:
                    self._seen.note_path(use, self._exists)
                    adding = self._program(use)
        except PermissionError:
            self._seen.incomplete.add("a process could not be observed, and reached no new host")
        if adding and not adding.done():
            self._tasks.start(_resume_after(adding, listener, call))
        else:
            listener.resume(call)

    def _exists(self, path: str) -> bool:
        return os.access(f".{path}", os.F_OK, dir_fd=self._root, follow_symlinks=False)

    def _dial(self, dial: Dial, thread: int) -> None:
        if self._gateway.listen(Listen(*dial), self._routing, self._spares):
            return
        address = as_address(dial.address)
        is_local = address and (address.is_loopback or address.is_unspecified)
        if is_local and dial.port in _listening_ports(thread):
            self._own_ports.add(dial.port)
        self._seen.add(self._refused, (self._gateway.host_at(*dial), dial.port))

    def _conclude(self) -> None:
        for host, port in self._refused - self._seen.reached:
            address = as_address(host)
            if host in ("localhost", "enclave") or (address and not is_public(host)):
                if port not in self._own_ports:  # the agent may have waited for its own server
                    self._seen.private.add(("127.0.0.1" if host == "localhost" else host, port))
            else:
                self._seen.unreached.setdefault((host, port), "the run was not given it")

    def _program(self, use: PathUse) -> asyncio.Task[None] | None:
        """The task that adds the program which this call is about, if it is about one."""
        found = use.action in ("look", "run") and _PROGRAM.fullmatch(use.path)
        if not found:
            return None
        name, seen = found[1], self._seen
        is_new = name not in self._programs and not self._tree.holds(f"/usr/bin/{name}")
        if is_new and not self._tree.holds(use.path) and (place := on_path(name)):
            self._programs[name] = self._tasks.start(self._add(name, place))
        if name in self._programs or self._tree.holds(f"/usr/bin/{name}"):
            if use.action == "run":
                seen.programs[name] = "ran"
            seen.programs.setdefault(name, "found")
        elif use.action == "run" and not self._tree.holds(use.path):
            seen.add(seen.absent_programs, name)
        return self._programs.get(name)

    async def _add(self, name: str, place: str) -> None:
        began = time.monotonic()
        try:
            why = self._tree.reason_to_withhold(name, place) or await self._tree.add_program(name)
        except (Problem, OSError) as error:
            why = f"it cannot be packed: {one_line(str(error))}"
        self._seen.seconds_held += time.monotonic() - began
        if why:
            self._seen.withheld_programs[name] = why
        else:
            self._seen.added_programs[name] = place


async def _resume_after(task: asyncio.Task[None], listener: Listener, call: Call) -> None:
    await asyncio.wait([task])
    listener.resume(call)


def _listening_ports(thread: int) -> set[int]:
    ports = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = map(str.split, Path(f"/proc/{thread}/net/{table}").read_text().splitlines())
            ports |= {int(row[1].partition(":")[2], 16) for row in rows if row[3] == _LISTENING}
    return ports
