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
    with _transferring(Transfer(kind="fetch", path=path, digest=digest)) as runner:
        yield from iter(lambda: runner.stream.read(_CHUNK), b"")


@contextmanager
def storing(path: str) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that takes the pieces of the output for `path`."""
    with _transferring(Transfer(kind="store", path=path)) as runner:

        def send(data: bytes) -> None:
            try:
                runner.socket.sendall(len(data).to_bytes(FRAME_PREFIX_BYTES, "big") + data)
            except ConnectionError:
                runner.read_reply()  # it may have said why
                raise

        yield lambda data: send(data) if data else None
        send(b"")
        runner.read_reply()


@contextmanager
def _transferring(request: Transfer) -> Iterator[RunnerLink]:
    try:
        with RunnerLink(TRANSFER_ADDRESS, _TIMEOUT) as runner:
            runner.ask(request)
            yield runner
    except (ConnectionError, TimeoutError):
        raise HostFailure("host-failed", f"The host broke off carrying {request.path}.") from None
