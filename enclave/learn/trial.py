"""The learning run: the agent in the ordinary jail, with no guest, quote, broker or relay.

It writes only to memory. Its secrets and arguments reach it by a socket, so they are in no file and
in no process's argv.
"""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from attest.base.files import allow_more_open_files, opened
from attest.errors import Unavailable
from enclave.base.home import state_folder
from enclave.bundle.index import MTIME, is_within
from enclave.bundle.stage import launch_command
from enclave.config import Limits
from enclave.contract.layout import AGENT_FOLDER
from enclave.dev.secrets import bearer_risk, oauth_clients
from enclave.events.console import Console
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Mount
from enclave.learn.access import Access
from enclave.learn.network import SPARE_SOCKETS, LearningGateway, LearningPlan
from enclave.learn.observations import Observations
from enclave.learn.observer import Observer
from enclave.learn.system_calls import Listener, compile_filter
from enclave.learn.tree import LAUNCHER, Tree
from enclave.run.paths import host_mounts
from enclave.services.gateway.dial import Resolve, system_resolve

_ORIGINALS = "/.originals"  # of the folders that the launcher copies
_SAMPLE_SECONDS = 0.1
_MAX_ERROR_BYTES = 1024


class Streams(NamedTuple):
    """The agent's standard streams."""

    stdin: bytes | BinaryIO
    stdout: BinaryIO
    stderr: BinaryIO


class _Files(NamedTuple):
    mounts: list[Mount]
    in_memory: list[str]
    copies: list[tuple[str, str]]


async def run_once(
    access: Access,
    tree: Tree,
    streams: Streams,
    stop: asyncio.Event,
    resolve: Resolve = system_resolve,
) -> Observations:
    """Run the agent to its end, or until `stop` is set, and return what it was seen to do."""
    allow_more_open_files()
    options, seen, files = access.options, Observations(), _files(access, tree)
    plan = LearningPlan(tree.built.config.network, new_hosts=options.new_hosts)
    argv, env = launch_command()
    with ExitStack() as held:
        console = held.enter_context(closing(Console()))
        ours, theirs = map(held.enter_context, socket.socketpair())
        spec = JailSpec(
            [*argv[:-1], LAUNCHER],
            env=env,
            cwd=AGENT_FOLDER,
            mounts=files.mounts,
            limits=Limits(time=options.seconds),
            defaults=jail_defaults(),
            files=plan.files,
            in_memory=files.in_memory,
            listeners=plan.listeners,
            stdin=theirs.fileno(),
            stdout=console.stdout.theirs,
            stderr=console.stderr.theirs,
        )
        socket.send_fds(ours, [b"\0"], [console.stdin.theirs])
        async with start_jail(spec) as jail:
            theirs.close()
            console.handed_over()
            console.stdout.send_to(streams.stdout)
            console.stderr.send_to(streams.stderr)
            console.stdin.feed(streams.stdin if access.given.agent.host_stdin else b"")
            folders = {
                path: held.enter_context(opened(f".{path}", os.O_PATH, jail.root))
                for path in jail.scratch
            }
            calls, *lent = await asyncio.to_thread(_exchange, ours, _order(access, files))
            held.callback(os.close, calls)
            sockets = [held.enter_context(socket.socket(fileno=each)) for each in lent]
            async with LearningGateway(
                plan,
                jail.sockets,
                connect_to=options.connect_to,
                brokers=(),
                on_event=seen.note_network,
                resolve=resolve,
                proxy=options.proxy,
                objection=partial(_objection, access, seen),
            ) as gateway:
                seen.network = gateway.usage
                observer = Observer(seen, tree, gateway, jail.root, sockets)
                sample = _disk_meter(seen, list(folders.values()))
                async with asyncio.TaskGroup() as group:  # if a watch fails, so does the run
                    watches = observer.watch(Listener(calls)), _stop_when(stop, jail, seen)
                    tasks = [group.create_task(each) for each in (*watches, _repeat(sample))]
                    seen.exit = await jail.wait()
                    for task in tasks:
                        task.cancel()
            sample()
            _note_changed_files(seen, folders[AGENT_FOLDER])
            for output in (console.stdout, console.stderr):
                await output.drained()
    if seen.network.unreported:
        seen.incomplete.add("it used more hosts than can be listed")
    return seen


def _objection(access: Access, seen: Observations, host: str) -> str | None:
    clients = [rule for rule in oauth_clients(access.secrets) if rule.host == host]
    return bearer_risk(clients, dict(seen.reached))


def _files(access: Access, tree: Tree) -> _Files:
    """The bundle's tree, with the agent's folder and each writable one as copies in memory."""
    config = tree.built.config
    of_the_host = [folder for folder in config.files if folder.mode != "measured"]
    writable = [folder.path for folder in of_the_host if folder.mode == "write"]
    covered = {folder.path for folder in of_the_host}
    inner = [
        f.path for f in config.files if f.path not in covered and is_within(f.path, AGENT_FOLDER)
    ]
    tops = [path for name in sorted(os.listdir(tree.root)) if (path := f"/{name}") not in covered]
    mounts = [Mount(Path(f"{tree.root}{at}"), at, trusted=True) for at in (*tops, *inner)]
    # An ordinary run's checks, which keep the runner's own keys from any agent.
    sourced = tuple(replace(f, mode="read") for f in of_the_host if f.path in access.sources)
    mounts += host_mounts(replace(config, files=sourced), access.sources, state_folder(), tree.root)
    for folder in of_the_host:
        if folder.mode == "read" and folder.path not in access.sources:
            mounts.append(Mount(Path(f"{tree.root}{folder.path}"), folder.path, trusted=True))
    copies = []
    for number, mount in enumerate(mounts):
        if mount.target in (AGENT_FOLDER, *writable):
            mounts[number] = replace(mount, target=f"{_ORIGINALS}/{number}")
            copies.append((mounts[number].target, mount.target))
    return _Files(mounts, [AGENT_FOLDER, *writable], copies)


def _order(access: Access, files: _Files) -> bytes:
    order = {
        "args": access.args,
        "env": {name: value.hex() for name, value in access.env.items()},
        "files": {path: value.hex() for path, value in access.files.items()},
        "copies": files.copies,
        "mounted": [folder.path for folder in access.given.files],
        "sockets": list(SPARE_SOCKETS.items()),
        "filter": compile_filter().hex(),
    }
    return json.dumps(order).encode()


def _exchange(channel: socket.socket, order: bytes) -> list[int]:
    """Send the order, and receive the filter's listener, a routing socket and the spare ones."""
    error, descriptors = b"", list[int]()
    with suppress(ConnectionError):
        channel.sendall(order, socket.MSG_NOSIGNAL)
        channel.shutdown(socket.SHUT_WR)
        most = 2 + sum(SPARE_SOCKETS.values())
        error, descriptors, _, _ = socket.recv_fds(channel, _MAX_ERROR_BYTES, most)
    if len(descriptors) < 2:
        why = error.decode(errors="replace") or "its launcher ended"
        raise Unavailable(f"The learning run could not start: {why}.", "Run `enclave doctor`.")
    for each in descriptors:
        os.set_inheritable(each, False)
    return descriptors


def _disk_meter(seen: Observations, folders: list[int]) -> Callable[[], None]:
    def used() -> int:
        return sum((fs.f_blocks - fs.f_bfree) * fs.f_frsize for fs in map(os.fstatvfs, folders))

    def sample() -> None:
        seen.peak_disk = max(seen.peak_disk, used() - at_the_start)

    at_the_start = used()
    return sample


async def _repeat(sample: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(_SAMPLE_SECONDS)
        sample()


async def _stop_when(stop: asyncio.Event, jail: Jail, seen: Observations) -> None:
    await stop.wait()
    seen.interrupted = True
    jail.terminate()
    await asyncio.sleep(jail.spec.grace)
    jail.kill()


def _note_changed_files(seen: Observations, agent_folder: int) -> None:
    for path in seen.used("update"):
        with suppress(OSError):
            inner = path.removeprefix(f"{AGENT_FOLDER}/")
            if inner != path and os.lstat(inner, dir_fd=agent_folder).st_mtime != MTIME:
                seen.changed.add(path)
