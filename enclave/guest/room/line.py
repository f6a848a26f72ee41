"""A call's line to the runner, which carries each `body` to the other enclave unread."""

import json
from typing import Any

from enclave.contract.rooms import MAX_LINE_BYTES
from enclave.guest.link import RunnerLink, connect

_CONNECT_TIMEOUT = 60.0


class Ended(Exception):
    """The runner's word for why the call goes no further. The host can make it any text."""


class Line(RunnerLink):
    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = connect(address, _CONNECT_TIMEOUT)
        self._socket.settimeout(None)  # the runner keeps the time, as it owns the clock anyway
        self._lines = self._socket.makefile("rb")

    def ask(self, kind: str, **fields: object) -> dict[str, Any]:
        self.tell(kind, **fields)
        reply: dict[str, Any] = json.loads(self._lines.readline(MAX_LINE_BYTES))
        if "ended" in reply:
            raise Ended(str(reply["ended"]))
        return reply

    def exchange(self, kind: str, body: str = "") -> str:
        return str(self.ask(kind, body=body)["body"])
