"""The guest's line to the runner: one JSON object a line. Nothing that comes back is trusted."""

import json
import os
import socket
from typing import Any, NoReturn, Self

from enclave.contract import layout
from enclave.guest.failures import Failure, Outage, Refusal

_MAX_REPLY_BYTES = 2 * 1024 * 1024  # a TPM quote with its firmware's event log
_TIMEOUT = 60.0


def connect(address: tuple[str, int], timeout: float) -> socket.socket:
    # Not `create_connection`, whose name look-up would import the IDNA codec on every start.
    connection = socket.socket()
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


class RunnerLink:
    def __init__(self, timeout: float = _TIMEOUT) -> None:
        self._socket = connect(layout.RUNNER_ADDRESS, timeout)
        self._lines = self._socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._socket.close()

    def await_order(self) -> dict[str, Any]:
        """Wait, for as long as it takes, until the runner has work for this enclave."""
        self._socket.settimeout(None)
        order = self.ask("ready")
        self._socket.settimeout(_TIMEOUT)
        return order

    def tell(self, kind: str, **fields: object) -> None:
        self._socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def ask(self, kind: str, **fields: object) -> dict[str, Any]:
        self.tell(kind, **fields)
        reply: dict[str, Any] = json.loads(self._lines.readline(_MAX_REPLY_BYTES))
        if "error" in reply:
            raise Outage("host-failed", reply["error"], reply.get("remedy", ""))
        return reply


def stop(failure: Failure) -> NoReturn:
    """Tell the runner why, and end this process whether or not it listens."""
    try:
        with RunnerLink() as runner:
            runner.ask(
                "stopped",
                refused=isinstance(failure, Refusal),
                code=failure.code,
                cause=failure.cause,
                remedy=failure.remedy,
            )
    finally:
        os._exit(failure.exit_code)
