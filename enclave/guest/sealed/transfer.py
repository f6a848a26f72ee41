"""Fetches sealed files from the runner, and hands it new ones. It sees only ciphertext."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from enclave.contract.layout import TRANSFER_ADDRESS
from enclave.contract.messages import FRAME_PREFIX_BYTES, Transfer
from enclave.guest.failures import HostFailure
from enclave.guest.link import RunnerLink

_CHUNK = 256 * 1024
_TIMEOUT = 600.0  # the runner may have a folder of large files to look through


def fetch(path: str, digest: str) -> Iterator[bytes]:
    """The pieces of the file that the host claims is the input for `path`."""
    with connected(path) as runner:
        runner.ask(Transfer(kind="fetch", path=path, digest=digest))
        yield from iter(lambda: runner.stream.read(_CHUNK), b"")


@contextmanager
def storing(path: str) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that takes the pieces of the output for `path`."""
    with connected(path) as runner:
        runner.ask(Transfer(kind="store", path=path))
        yield lambda data: send_frame(runner, data) if data else None
        send_frame(runner, b"")
        runner.read_reply()


def send_frame(runner: RunnerLink, data: bytes) -> None:
    """Send a piece of a file. An empty one ends it."""
    try:
        runner.socket.sendall(len(data).to_bytes(FRAME_PREFIX_BYTES, "big") + data)
    except ConnectionError:
        runner.read_reply()  # it may have said why
        raise


@contextmanager
def connected(what: str) -> Iterator[RunnerLink]:
    """A connection for one transfer."""
    try:
        with RunnerLink(TRANSFER_ADDRESS, _TIMEOUT) as runner:
            yield runner
    except (ConnectionError, TimeoutError):
        raise HostFailure("host-failed", f"The host broke off carrying {what}.") from None
