"""Admits a call for one of its secrets, and says what must then follow its traffic."""

from typing import NamedTuple

from attest.base.net.relayed import RelayRule
from attest.relay.active import ActiveCall, Use
from attest.relay.screening import Headers


class Observer:
    """Follows one admitted call, less the secrets. Raising Refused from a method cuts the call."""

    def on_response(self, status: int, headers: Headers) -> None:
        """The response's head, before the agent has it. For a WebSocket, the status is 101."""

    def on_data(self, data: bytes, *, last: bool) -> bytes:
        """A piece of the response's body. Returns what the agent gets. A cut body has no last."""
        return data

    async def on_agent_message(self, message: str | bytes) -> str | bytes:
        """A whole WebSocket message from the agent. Returns what the upstream gets."""
        return message

    async def on_upstream_message(self, message: str | bytes) -> None:
        """A whole WebSocket message from the upstream, before the agent has it."""


class Admitted(NamedTuple):
    """The rule that allows the call, and what follows it."""

    rule: RelayRule
    observer: Observer


async def admit(active: ActiveCall, use: Use) -> Admitted:
    """Judge the call, charge it and record it, or raise Refused with nothing charged."""
    return Admitted(await use.entry.admit(active.body.length or 0), Observer())
