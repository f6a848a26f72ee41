"""The runner's own watch on the lease, which holds if the agent silences the guest."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from attest.errors import Refused
from attest.identity import BrokerIdentity
from enclave.events.report import Ending

# The guest renews at 0.8 of the period.
_OVERDUE_AT = 0.9
_CHECKS_PER_PERIOD = 4
_TIME_TO_EXIT = 2.0  # for an interpreter that has given its lease back


class LeaseWatch:
    """Checks each lease that the guest hands in, and tracks when the latest one lapses."""

    def __init__(self, broker: BrokerIdentity, measurement: str) -> None:
        self._broker = broker
        self._measurement = measurement
        self._lease: dict[str, Any] = {}
        self._accepted = 0.0
        self._clock_offset = math.inf  # our clock minus the broker's lease clock

    @property
    def id(self) -> str | None:
        return self._lease.get("id")

    @property
    def steady_pcrs(self) -> list[int]:
        """The PCRs that the policy does not let change during the lease."""
        return list(self._lease["steady_pcrs"])

    @property
    def deadline(self) -> float:
        """When the lease lapses, on this machine's monotonic clock."""
        return self._local(self._lease["exp"])

    def accept(self, statement: str) -> None:
        from attest.wire import keys, statements  # these import `cryptography`, which is slow

        try:
            key = keys.from_jwk(self._broker.statement_key)
            lease = statements.verify(statements.LEASE, statement, key)
        except ValueError as error:
            raise Refused("bad-lease", f"The runner refuses this lease: {error}.") from None
        if lease["measurement"] != self._measurement or self.id not in (None, lease["id"]):
            raise Refused("bad-lease", "The runner refuses this lease: it is another run's.")
        if self._lease and lease["iat"] < self._lease["iat"]:
            return
        self._lease, self._accepted = lease, time.monotonic()
        # The offset never rises here, so an agent gains no time by handing in a lease late.
        self._clock_offset = min(self._clock_offset, self._accepted - lease["iat"])

    def compare_clocks(self, asked: float, broker_time: float) -> None:
        """The broker itself read `broker_time` after our clock read `asked`.

        This makes up for a broker's clock that runs slow. No lease gets more than its lifetime.
        """
        latest = self._accepted - self._lease["iat"]
        self._clock_offset = min(max(self._clock_offset, asked - broker_time), latest)

    async def until_lost(self, investigate: Callable[[str], Awaitable[Ending | None]]) -> Ending:
        """While a renewal is overdue, `investigate(lease id)` may find a reason to stop early."""
        while (left := self.deadline - time.monotonic()) > 0:
            period = self._lease["renew"]
            wait = self._local(self._lease["iat"]) + period * _OVERDUE_AT - time.monotonic()
            if wait <= 0:
                try:
                    async with asyncio.timeout(left):
                        if ending := await investigate(self._lease["id"]):
                            if ending.code == "lease-finished":
                                await asyncio.sleep(_TIME_TO_EXIT)
                            return ending
                except TimeoutError:
                    continue
                wait = period / _CHECKS_PER_PERIOD
            await asyncio.sleep(min(wait, left))
        return Ending(
            "lease-lost",
            "lease-lapsed",
            "The lease lapsed unrenewed.",
            "Check that the broker is up, and that this host can reach it.",
        )

    def _local(self, broker_time: float) -> float:
        return broker_time + self._clock_offset
