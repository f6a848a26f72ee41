"""Where the guest forks: into the supervisor, and the process that becomes the agent."""

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import gc
import io
import json
import os
import sys
import time
from functools import partial
from typing import NoReturn

from enclave.contract import layout
from enclave.contract.config import Agent, Config
from enclave.guest.agent import Uncaught, run_agent
from enclave.guest.child import UNDER_GRAMINE, Child, replace


def main() -> NoReturn:
    """Fork. Neither process returns: the agent's ends by raising `SystemExit`."""
    with open(layout.CONFIG, "rb") as file:
        manifest = file.read()
    config: Config = json.loads(manifest)
    if UNDER_GRAMINE:
        _connect_stderr()
    mode = config["agent"]["console"]
    captures = mode == "sealed" or (mode == "plain" and bool(config["secrets"]))
    child = Child(partial(_become_agent, config), captures=captures)

    gc.disable()  # imports make next to no garbage
    from enclave.guest.supervisor import supervise

    gc.freeze()
    gc.enable()
    supervise(config, manifest, child, captures=captures)


def _connect_stderr() -> None:
    """Give stderr a stream of its own, which children inherit. Gramine has one for both."""
    import _socket

    connection = _socket.socket()
    connection.connect(layout.STDERR_ADDRESS)
    replace(2, connection.detach())


def _become_agent(
    config: Config, args: list[str], secrets: dict[bytes, bytes], file_size: tuple[int, int] | None
) -> NoReturn:
    agent, first_process, supervisor = config["agent"], os.getpid(), os.getppid()
    os.environ.update(agent["env"])
    # Set after exec, so /proc/PID/environ does not show them.
    os.environb.update(secrets)
    time.tzset()
    if file_size:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, file_size)
    _prepare_streams(agent, [each["path"] for each in config["files"] if each["sealed"]])
    _prepare_sockets(config)
    try:
        run_agent(agent["entry"], args)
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


def _prepare_streams(agent: Agent, sealed: list[str]) -> None:
    if not agent["host_stdin"]:
        replace(0, os.open(os.devnull, os.O_RDONLY))
    if UNDER_GRAMINE:
        # There /dev/tty is the host's stdin and stdout. Children inherit this mode.
        readable = 0o400 if agent["host_stdin"] else 0
        os.chmod("/dev/tty", readable | (0o200 if agent["console"] == "raw" else 0))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its far end is a pipe, but someone is probably watching.
        sys.stdout.reconfigure(line_buffering=True)
    if sealed and agent["console"] == "plain":
        from enclave.guest.sealed.tracebacks import withhold_messages

        withhold_messages(sealed)
