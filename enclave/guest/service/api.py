"""`enclave_agent.caller`, which runs in the agent's process."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple


class Caller(NamedTuple):
    """Whom a connection's certificate names."""

    name: str  # as in `allow`: "agent:NAME" or "client:NAME"
    spiffe_id: str


def caller_members(ask: Callable[[str, Any], Any]) -> dict[str, object]:
    """What `enclave_agent` gains. `ask` makes a call to the supervisor."""

    @lru_cache(maxsize=1024)  # no address is used for a second caller
    def look_up(host: str, port: int) -> Caller | None:
        identity = ask("caller", (host.removeprefix("::ffff:"), port))
        return Caller(*identity) if identity else None

    def caller(address: Sequence[Any]) -> Caller | None:
        """Who is at a connection's peer address, such as `request.client`. None on a public port.

        Raises `Refused` for an address that no caller's connection has.
        """
        if (
            isinstance(address, str | bytes)
            or not isinstance(address, Sequence)
            or len(address) < 2
        ):
            raise TypeError("caller() takes the peer's address as (host, port).")
        return look_up(str(address[0]), int(address[1]))

    return {"caller": caller, "Caller": Caller}
