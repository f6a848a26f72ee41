"""Starts the development broker's process, which imports its web server and awaits its settings.

Those imports are the longest part of `run --dev`. So this module is light, and the command calls
`start_ahead` before it imports anything else.
"""

import atexit
import gc
import os
import socket
import subprocess
import sys

_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
# -P and an explicit path: a folder named `enclave` in the working folder must not be imported.
_SERVER = "import sys; sys.path.append(sys.argv[1]); import enclave.dev.process as s; s.main()"


class BrokerProcess:
    """`listener` is that of an earlier one, whose address this one takes over."""

    def __init__(self, listener: socket.socket | None = None) -> None:
        # It stays open here too, so that no other program can take the address of one that dies.
        self.listener = listener or socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.channel, theirs = socket.socketpair()
        with theirs:
            # It exits when its stdin closes, so it outlives no runner, however that ends.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVER, _PACKAGES, str(self.listener.fileno())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[self.listener.fileno()],
                start_new_session=True,
            )

    def kill(self) -> None:
        self._process.kill()  # its store is in memory
        self._process.wait()


_ahead: list[BrokerProcess] = []


def start_ahead() -> None:
    """Start a broker's process now, for `take_or_start` to hand out later."""
    _ahead.append(BrokerProcess())
    atexit.register(_ahead[-1].kill)


def take_or_start() -> BrokerProcess:
    """The process that was started ahead, or else a new one."""
    return _ahead.pop() if _ahead else BrokerProcess()


def main() -> None:
    """The entry point of the broker's process, which imports its server as fast as it can."""
    gc.disable()  # imports make next to no garbage
    # On import, aiohttp parses every public root twice, for client contexts that we never use.
    roots = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    from enclave.dev import server

    if roots is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = roots
    gc.freeze()
    gc.enable()
    server.main()
