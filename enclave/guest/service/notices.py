"""Tells the runner of refused connections, so that they appear among the run's denials."""

import socket
import time
from contextlib import suppress

from enclave.contract import service
from enclave.contract.config import Config
from enclave.contract.service import Reason

_REPEAT_SECONDS = 10  # a datagram may be lost
_MAX_REMEMBERED = 256


class Notices:
    """The host sees that a connection failed. It learns whose only where the audit hook is on."""

    def __init__(self, config: Config) -> None:
        chosen = config["agent"]["audit_hook"]
        hides = any(folder["sealed"] for folder in config["files"])
        self._names_callers = (
            config["broker"]["simulated"] and not hides if chosen is None else chosen
        )
        self._hosts = {rule["host"] for rule in config["network"]}
        self._told: set[bytes] = set()
        self._since = 0.0

    def tell(self, reason: Reason, port: int, name: str) -> None:
        """A flood of refusals costs the runner next to nothing."""
        shown = name if self._names_callers or name in self._hosts else ""
        notice = f"{reason} {port} {shown}".encode()
        if (now := time.monotonic()) > self._since + _REPEAT_SECONDS:
            self._told, self._since = set(), now
        if notice not in self._told and len(self._told) < _MAX_REMEMBERED:
            self._told.add(notice)
            with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagrams:
                datagrams.sendto(notice, service.NOTICES_ADDRESS)
