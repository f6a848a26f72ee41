"""Where the guest forks: into the supervisor, and the process that becomes the agent."""

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import gc
import io
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from enclave.contract import layout
from enclave.contract.config import Agent, Config
from enclave.guest.agent import Uncaught, run_agent
from enclave.guest.child import STREAMS, UNDER_GRAMINE, Child, await_start, replace

_KEPT_BYTES = 8 * 2**20  # at each end of each stream of a sealed console


def main() -> NoReturn:
    """Fork. Neither process returns: the agent's ends by raising `SystemExit`."""
    with open(layout.CONFIG, "rb") as file:
        manifest = file.read()
    config: Config = json.loads(manifest)
    if UNDER_GRAMINE:
        _connect_stderr()
    mode, preloads = config["agent"]["console"], bool(config["agent"]["preload"])
    # An agent that can reach a service may fetch a token for it, which is masked as a secret is.
    has_credentials = bool(config["secrets"] or config["network"] or config["listen"])
    captures = preloads or mode == "sealed" or (mode == "plain" and has_credentials)
    become = partial(_become_warm_agent, config) if preloads else partial(_become_agent, config)
    child = Child(become, captures=captures, early=preloads)
    _become_supervisor(config, manifest, child, captures=captures)


def _become_supervisor(
    config: Config, manifest: bytes, child: Child, *, captures: bool
) -> NoReturn:
    """Serve the child first, because one that preloads need not wait for what attests to load."""
    from enclave.guest import delivery
    from enclave.guest.console import Kept, Masked, Sink, token_shapes
    from enclave.guest.serving import ChildServer

    mode, watch = config["agent"]["console"], None
    kept = {name: Kept(_KEPT_BYTES, _KEPT_BYTES) for name in STREAMS if mode == "sealed"}
    secrets, tokens = ({}, set()) if mode == "raw" else (delivery.delivered, token_shapes)
    masked = {name: Masked(STREAMS[name], secrets, tokens) for name in STREAMS if captures}
    sinks: Mapping[str, Sink] = kept or masked
    if config["agent"]["preload"]:
        from enclave.guest.preload.watch import Watch  # only such a bundle has it

        watch = Watch(config, child, sinks)
    server = ChildServer(child, watch.sinks if watch else sinks, config["files"])
    if server.tree:
        delivery.after_writing.append(partial(server.tree.take_over, layout.SECRETS_FOLDER))
    if watch:
        watch.start(server)
    from enclave.guest.supervisor import supervise

    gc.freeze()
    gc.enable()
    supervise(config, manifest, child, (server, kept, watch))


def _connect_stderr() -> None:
    """Give stderr a stream of its own, which children inherit. Gramine has one for both."""
    import _socket

    connection = _socket.socket()
    connection.connect(layout.STDERR_ADDRESS)
    replace(2, connection.detach())


def _become_agent(
    config: Config, args: list[str], secrets: dict[bytes, bytes], file_size: tuple[int, int] | None
) -> NoReturn:
    _prepare(config, host_stdin=config["agent"]["host_stdin"])
    _take_run(secrets, file_size)
    _run(lambda: run_agent(config["agent"]["entry"], args))


def _become_warm_agent(config: Config, notes: int, orders: int) -> NoReturn:
    """Import the manifest's `preload` with no stdin, and only then wait for the run."""
    from select import select

    from enclave.guest.preload.importing import Preloader

    agent = config["agent"]
    stdin = os.dup(0) if agent["host_stdin"] else None
    _prepare(config, host_stdin=False)
    preloader = Preloader(config, notes)

    def preload(start_python: Callable[[], None]) -> None:
        preloader.load(start_python, lambda: bool(select([orders], [], [], 0)[0]))
        args, secrets, file_size = await_start(orders)
        if stdin is not None:
            replace(0, stdin)
            _restrict_terminal(agent, host_stdin=True)
        _take_run(secrets, file_size)
        preloader.finish(args[len(agent["args"]) :])

    _run(lambda: run_agent(agent["entry"], agent["args"], prepare=preload))


def _prepare(config: Config, *, host_stdin: bool) -> None:
    agent = config["agent"]
    os.environ.update(agent["env"])
    time.tzset()
    if not host_stdin:
        replace(0, os.open(os.devnull, os.O_RDONLY))
    _restrict_terminal(agent, host_stdin=host_stdin)
    _prepare_output(agent, [each["path"] for each in config["files"] if each["sealed"]])
    _prepare_sockets(config)


def _take_run(secrets: dict[bytes, bytes], file_size: tuple[int, int] | None) -> None:
    # Set after exec, so /proc/PID/environ does not show them.
    os.environb.update(secrets)
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size)


def _run(agent: Callable[[], NoReturn]) -> NoReturn:
    first_process, supervisor = os.getpid(), os.getppid()
    try:
        agent()
    except (Uncaught, KeyboardInterrupt):
        if os.getpid() == first_process:
            os.kill(supervisor, _signal.SIGUSR1)  # its exit code alone would not show that
        raise


def _prepare_sockets(config: Config) -> None:
    if not UNDER_GRAMINE and any(rule["agent"] for rule in config["network"]):
        from enclave.guest.service.inherited import inherited_listeners

        for listener in inherited_listeners().values():  # they are the supervisor's
            listener.close()
    served = {each["port"] for each in config["listen"]}
    if shared := served & {rule["port"] for rule in config["network"]}:
        from enclave.guest.service.binding import narrow_binds

        narrow_binds(shared)


def _restrict_terminal(agent: Agent, *, host_stdin: bool) -> None:
    if UNDER_GRAMINE:
        # There /dev/tty is the host's stdin and stdout. Children inherit this mode.
        readable = 0o400 if host_stdin else 0
        os.chmod("/dev/tty", readable | (0o200 if agent["console"] == "raw" else 0))


def _prepare_output(agent: Agent, sealed: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its far end is a pipe, but someone is probably watching.
        sys.stdout.reconfigure(line_buffering=True)
    if sealed and agent["console"] == "plain":
        from enclave.guest.sealed.tracebacks import withhold_messages

        withhold_messages(sealed)
