"""The guest's connections to the runner. Nothing that comes back on them is trusted."""

import json
import os
import socket
from typing import Any, NoReturn, Self, cast

from enclave.contract import layout
from enclave.contract.messages import MAX_REPLY_BYTES, Message, Reply, Stopped
from enclave.guest.failures import Failure, HostFailure, Refusal

TIMEOUT = 60.0


class Connection:
    """A TCP connection, which is read through `stream`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.stream = connection, connection.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stream.close()
        self.socket.close()


def connect(address: tuple[str, int], timeout: float | None) -> socket.socket:
    """Like `create_connection`, whose name look-up would import the IDNA codec on every start."""
    connection = socket.socket()
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


class RunnerLink(Connection):
    """Sends the contract's messages to one of the runner's addresses."""

    def __init__(
        self, address: tuple[str, int] = layout.RUNNER_ADDRESS, timeout: float | None = TIMEOUT
    ) -> None:
        super().__init__(connect(address, timeout))

    def tell(self, message: Message[Any]) -> None:
        self.socket.sendall(message.encode())

    def ask(self, message: Message[Reply]) -> Reply:
        self.tell(message)
        return cast("Reply", self.read_reply())

    def read_reply(self) -> dict[str, Any]:
        try:
            reply = dict(json.loads(self.stream.readline(MAX_REPLY_BYTES)))
        except (ValueError, TypeError, RecursionError):
            raise HostFailure("host-failed", "The host broke off its reply.") from None
        if "error" in reply:
            raise HostFailure("host-failed", str(reply["error"]), str(reply.get("remedy", "")))
        return reply


def stop(failure: Failure) -> NoReturn:
    """Tell the runner why, and end this process whether or not it listens."""
    refused = isinstance(failure, Refusal)
    told = Stopped(refused=refused, code=failure.code, cause=failure.cause, remedy=failure.remedy)
    try:
        with RunnerLink() as runner:
            runner.ask(told)
    finally:
        os._exit(failure.exit_code)
