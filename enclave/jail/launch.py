"""Starts a program in a jail, and leaves nothing behind.

1. The runner checks the mounts, makes control groups, and starts bubblewrap.
2. bubblewrap builds the namespaces and the file tree, loads the filter, and starts `init.py`.
3. That forks. The child joins the groups, sends out the root folder and new sockets, and waits.
4. The runner checks what was mounted, binds the sockets, sets limits, and lets the child go on.
5. The child becomes the program.

Those steps wait only through `enclave.base.waiting`, so they can come before any event loop.
"""

import array
import contextlib
import errno
import fcntl
import os
import signal
import socket
import stat
import struct
import subprocess
import time
import weakref
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from attest.base.memfd import memfd_create
from attest.errors import BadInput, Unavailable
from enclave.base.waiting import has_loop, in_thread, interruption, readable
from enclave.jail import init, landlock, mounts, network
from enclave.jail.bubblewrap import explain_failure, find_bubblewrap
from enclave.jail.executable import FAILURE
from enclave.jail.failures import explain_step, explaining_errors
from enclave.jail.libc import pidfd_open
from enclave.jail.limits import Enforcer
from enclave.jail.root import drop_root_rights, is_host_root, private_in_proc
from enclave.jail.sampling import SYSTEM_V_TABLES, MemoryMeter, read_mounts
from enclave.jail.spec import JailSpec
from enclave.jail.syscalls import compile_filter

if TYPE_CHECKING:
    import asyncio

    from enclave.jail.running import Jail

_EXIT_SECONDS = 10  # for bubblewrap to end by itself; a dead network mount can hang it
_MAX_STDERR = 2000
_CREDENTIALS = struct.Struct("<3i")
_KEY_NAMES = "/proc/keys"  # lists the keys of the runner's user

_channels: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_queues = weakref.WeakValueDictionary["asyncio.AbstractEventLoop", "asyncio.Lock"]()


@contextlib.asynccontextmanager
async def start_jail(spec: JailSpec) -> AsyncIterator["Jail"]:
    """Enter with the program running. On leaving, by any path, every process in the jail is gone.

    Raises `Unavailable` where this machine cannot confine it, and `BadInput` for a faulty `spec`.
    """
    async with launch_jail(spec) as launch:
        yield launch.follow()


@contextlib.asynccontextmanager
async def launch_jail(spec: JailSpec) -> AsyncIterator["JailLaunch"]:
    """As `start_jail`, for a caller that may have no event loop yet."""
    if has_loop():
        import asyncio

        # One launch for each turn of the loop, so that a burst of them does not stall other runs.
        async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await asyncio.sleep(0)
    with contextlib.ExitStack() as held:
        launch = JailLaunch(spec, held)
        try:
            with explaining_errors():
                await launch.start()
            yield launch
        finally:
            await launch.stop()


class JailLaunch:
    """One jail, from `launch_jail`."""

    def __init__(self, spec: JailSpec, held: contextlib.ExitStack) -> None:
        self._spec = spec
        self._held = held  # released when the jail is gone
        self._starting = held.enter_context(contextlib.ExitStack())  # and when the program starts
        self._bubblewrap = find_bubblewrap()
        self._process: subprocess.Popen[bytes] | None = None
        self._jail: Jail | None = None

    async def start(self) -> None:
        if any(mount.service for mount in self._spec.mounts):  # these alone need a loop
            from enclave.jail.forwarding import with_services_forwarded

            self._spec = with_services_forwarded(self._spec, self._starting, self._held)
        spec = self._spec
        listeners = list(dict.fromkeys(spec.listeners))
        self._sockets_needed = network.sockets_needed(listeners)
        self._enforcer = Enforcer(spec, self._held)
        sampled = "memory" in self._enforcer.sampled
        self._tables = [path for path in SYSTEM_V_TABLES if sampled and os.path.exists(path)]
        self._scratch = mounts.scratch_sizes(spec)
        self._pinned = mounts.pin_mounts(spec, self._starting)
        self._ruleset = self._keep(landlock.create_ruleset()) if landlock.version() else None
        hidden = [_KEY_NAMES] if os.path.exists(_KEY_NAMES) else []
        if not landlock.guards_sockets():
            hidden += await in_thread(lambda: mounts.find_sockets(self._pinned))
        self._spawn(hidden)
        has_kvm = any(mount.device and mount.target == "/dev/kvm" for mount in spec.mounts)
        # bubblewrap reads the filter last, so the first one compiles while it works.
        with self._filter, contextlib.suppress(ConnectionError):
            compiled = compile_filter(pinned=self._enforcer.pins_cpus, hypervisor=has_kvm)
            self._filter.sendall(compiled, socket.MSG_NOSIGNAL)
        roots_own = private_in_proc() if is_host_root() else None  # and this is listed

        pid, (root, *tables), sockets = await self._receive_descriptors()
        program = pidfd_open(pid)
        self._held.callback(os.close, program)
        mounts.verify_mounts(self._pinned, root)
        bound = network.bind_listeners(listeners, sockets)
        self._enforcer.apply(pid)
        if self._ruleset is not None:
            streams = [each for each in self._stdio if each is not None]
            landlock.add_rules(self._ruleset, root, spec.mounts, self._scratch, streams)
        if roots_own is not None:
            await drop_root_rights(program, spec.mounts, roots_own)
        mount_table = read_mounts(root)
        # Made now, because it takes whatever shared memory is in use already to be the host's.
        meter = MemoryMeter(root, self._scratch, tables) if sampled else None
        with contextlib.suppress(ConnectionError):  # killed already, as `wait` will tell
            self._control.send(b"!", socket.MSG_NOSIGNAL)
            await readable(self._control.fileno())
            if report := self._control.recv(FAILURE.size):
                raise explain_step(self._script, report, spec)
        self._starting.close()
        _offer_to_oom_killer(pid)
        self._started = pid, root, bound, mount_table, program, self._lifeline, meter, self._held

    def follow(self) -> "Jail":
        """Watch the program from the running loop. Call this once, before it is given any work."""
        from enclave.jail.running import Jail

        with explaining_errors():
            self._jail = Jail(self._spec, self._enforcer, *self._started)
        return self._jail

    async def stop(self) -> None:
        """End the jail and wait for it, however often the caller is cancelled meanwhile."""
        if self._process is None:
            return
        if self._jail:
            self._jail.kill()
        self._lifeline.shutdown(socket.SHUT_WR)
        self._starting.close()
        deadline, cancelled = time.monotonic() + _EXIT_SECONDS, None
        while self._process.poll() is None:
            if time.monotonic() >= deadline:
                os.killpg(self._process.pid, signal.SIGKILL)
                deadline += _EXIT_SECONDS
            try:
                await readable(self._exited, seconds=deadline - time.monotonic())
            except interruption() as error:
                cancelled = error
        if cancelled:
            raise cancelled

    def _spawn(self, hidden: list[str]) -> None:
        spec = self._spec
        with contextlib.ExitStack() as lent:  # the jail gets copies of these

            def lend(descriptor: int) -> int:
                lent.callback(os.close, descriptor)
                return descriptor

            def channel(owner: contextlib.ExitStack, kind: int) -> tuple[socket.socket, int]:
                ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
                ours.setblocking(False)
                _channels.add(ours)
                return owner.enter_context(ours), lend(theirs.detach())

            self._lifeline, lifeline = channel(self._held, socket.SOCK_SEQPACKET)
            self._control, control = channel(self._starting, socket.SOCK_SEQPACKET)
            self._filter, seccomp = channel(self._starting, socket.SOCK_STREAM)
            self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._stdio = list(map(self._copy_stream, (spec.stdin, spec.stdout, spec.stderr)))
            memberships = self._enforcer.groups.membership_files()
            groups = [lend(os.open(path, os.O_WRONLY)) for path in memberships]
            inherited = init.Descriptors(lifeline, control, self._stdio, groups, self._ruleset)
            self._script = init.init_script(spec, inherited, self._tables, self._sockets_needed)
            image = lend(_memory_file(self._script.link()))
            files = {path: lend(_memory_file(content)) for path, content in spec.files.items()}
            self._stderr = self._keep(_memory_file(b""))
            command = self._bubblewrap.command(
                mounts=self._pinned,
                files=files,
                scratch=self._scratch,
                hidden=hidden,
                init_image=image,
                seccomp=seccomp,
            )
            # This uses vfork, so its cost does not grow with the runner's size.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._stderr,
                stderr=self._stderr,
                pass_fds=(*inherited.numbers(), *files.values(), image, seccomp),
                env={},
                start_new_session=True,  # Ctrl-C is the runner's to handle
            )
        try:
            self._exited = pidfd_open(process.pid)
        except OSError:
            self._starting.close()  # with no filter to read, bubblewrap gives up
            process.wait()
            raise
        self._process = process
        self._held.callback(os.close, self._exited)

    async def _receive_descriptors(self) -> tuple[int, list[int], list[socket.socket]]:
        """The process that will be the program, the jail's root and tables, and its sockets."""
        space = socket.CMSG_SPACE(4 * init.BATCH) + socket.CMSG_SPACE(_CREDENTIALS.size)
        files: list[int] = []
        sockets: list[socket.socket] = []
        while not files or len(sockets) < len(self._sockets_needed):
            await self._wait_for_control()
            data, extras, flags, _ = self._control.recvmsg(
                FAILURE.size, space, socket.MSG_CMSG_CLOEXEC
            )
            parts = {kind: content for _, kind, content in extras}
            for descriptor in array.array("i", parts.get(socket.SCM_RIGHTS, b"")):
                if len(files) <= len(self._tables):
                    files.append(descriptor)
                    self._held.callback(os.close, descriptor)
                else:
                    sockets.append(self._held.enter_context(socket.socket(fileno=descriptor)))
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if len(data) == FAILURE.size:
                raise explain_step(self._script, data, self._spec)
            if not data:
                raise await self._explain_early_exit()
        return _CREDENTIALS.unpack(parts[socket.SCM_CREDENTIALS])[0], files, sockets

    async def _wait_for_control(self) -> None:
        """If bubblewrap fails before it releases its child, the child keeps the socket open."""
        control = self._control.fileno()
        if await readable(control, self._exited) != control and self._process:
            os.killpg(self._process.pid, signal.SIGKILL)  # not yet reaped, so the id is its own
            await readable(control)

    def _copy_stream(self, descriptor: int | None) -> int | None:
        if descriptor is None:
            return None
        found = os.fstat(descriptor)
        if stat.S_ISDIR(found.st_mode):
            raise BadInput("A standard stream is a folder, which would lead out of the jail.")
        if stat.S_ISCHR(found.st_mode) and found.st_rdev == os.stat(os.devnull).st_rdev:
            return None  # the jail's own is protected from chmod, and the host's is not
        return self._keep(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3))

    def _keep(self, descriptor: int) -> int:
        self._starting.callback(os.close, descriptor)
        return descriptor

    async def _explain_early_exit(self) -> Unavailable:
        await readable(self._exited)
        if text := os.pread(self._stderr, _MAX_STDERR, 0).decode(errors="replace").strip():
            return explain_failure(self._bubblewrap, text)
        return Unavailable(
            "The jail was killed while it started.", "Raise the memory limit, if there is one."
        )


def _offer_to_oom_killer(pid: int) -> None:
    """If the host runs out of memory all the same, the kernel should pick from the jails."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
        file.write(b"1000")


def _close_channels() -> None:
    """A fork of the runner must not keep its jails alive."""
    for channel in list(_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_channels)


def _memory_file(content: bytes) -> int:
    with open(memfd_create("jail"), "wb") as file:
        file.write(content)
        file.seek(0)
        return os.dup(file.fileno())
