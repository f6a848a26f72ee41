"""Checks what the broker signs for a run: its leases, and its close.

The agent can silence the guest or pose as it, so the runner believes only the broker's signature.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from attest.errors import Problem, Refused
from attest.identity import BrokerIdentity
from enclave.contract.messages import Unclosed
from enclave.events.report import Ending, one_line

# The guest renews at 0.8 of the period.
_OVERDUE_AT = 0.9
_CHECKS_PER_PERIOD = 4
_TIME_TO_EXIT = 2.0  # for an interpreter that has given its lease back

_UNTRUSTED = "Trust no output of it. `enclave broker audit` lists such runs."
_JWS = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)


def _verified(broker: BrokerIdentity, text: str, what: Literal["lease", "close"]) -> dict[str, Any]:
    from attest.wire import keys, statements  # these import `cryptography`, which is slow

    kind = statements.LEASE if what == "lease" else statements.CLOSED
    try:
        return statements.verify(kind, text, keys.from_jwk(broker.statement_key))
    except ValueError as error:
        code = "bad-lease" if what == "lease" else "bad-closing"
        raise Refused(code, f"The runner refuses this {what}: {error}.") from None


class LeaseWatch:
    """Checks each lease that the guest hands in, and tracks when the latest one lapses."""

    def __init__(self, broker: BrokerIdentity, measurement: str) -> None:
        self._broker = broker
        self._measurement = measurement
        self._lease: dict[str, Any] = {}
        self.statement = ""  # the latest, as the broker signed it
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
        return float(self._lease["exp"]) + self._clock_offset

    def accept(self, statement: str) -> None:
        lease = _verified(self._broker, statement, "lease")
        if lease["measurement"] != self._measurement or self.id not in (None, lease["id"]):
            raise Refused("bad-lease", "The runner refuses this lease: it is another run's.")
        if self._lease and lease["iat"] < self._lease["iat"]:
            return
        self._lease, self.statement, self._accepted = lease, statement, time.monotonic()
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
            overdue = self._lease["iat"] + self._clock_offset + period * _OVERDUE_AT
            if (wait := overdue - time.monotonic()) <= 0:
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


class Closure:
    """How one run closed. `keep`, if set, saves a statement that no broker took."""

    def __init__(self, broker: BrokerIdentity) -> None:
        self._broker = broker
        self.countersignature = ""
        self.receipt: bytes | None = None
        self._failures: list[str] = []
        self._unclosed: Unclosed | None = None
        self.keep: Callable[[str], list[Path]] | None = None
        self.kept: list[Path] = []
        self._keeping_error = ""

    def accept(self, countersignature: str, lease: str | None) -> None:
        claims = _verified(self._broker, countersignature, "close")
        if claims["lease"] != lease:
            raise Refused("bad-closing", "The runner refuses this close: it is another run's.")
        self.countersignature, self._failures = countersignature, claims["failures"]
        self._unclosed = None  # the broker came back
        while self.kept:
            with suppress(OSError):  # one that stays is harmless
                self.kept.pop().unlink()

    def note(self, unclosed: Unclosed) -> None:
        if self.countersignature:
            return
        self._unclosed = unclosed
        # Keep it at once, because the runner may be killed while the guest tries again. The agent
        # can send this message too, so only one small file is ever written.
        if self.keep and not self.kept and _JWS.fullmatch(unclosed.statement):
            try:
                self.kept = self.keep(unclosed.statement)
            except Problem as problem:
                self._keeping_error = f" Its statement is lost. {problem.cause}"

    @property
    def late_remedy(self) -> str:
        """How the run can still close, or "" if it cannot."""
        unclosed = self._unclosed
        if not (self.kept and unclosed) or (unclosed.refused and unclosed.code != "lease-lapsed"):
            return ""
        import shlex  # only a run that failed to close needs it

        command = f"enclave close {shlex.quote(str(self.kept[0]))} --broker URL"
        return f"Once the broker is back, run `{command}`. Or send that file to the owner."

    @property
    def guest_error(self) -> str:
        """What the guest says went wrong at the end. The agent can forge that."""
        return one_line(self._unclosed.cause if self._unclosed else " ".join(self._failures))

    def fault(self, *, needs_closing: bool, needs_receipt: bool) -> Ending | None:
        """Why a run that its agent ended must not pass for a clean one."""
        unclosed = self._unclosed
        if unclosed and unclosed.refused:
            return Ending("lease-lost", one_line(unclosed.code), self.guest_error, observer="guest")
        if self._failures or (unclosed and not unclosed.whole):
            return Ending("incomplete", "closing-failed", self.guest_error, observer="guest")
        if needs_closing and not self.countersignature:
            cause = self.guest_error or "Its guest ended without a closing statement."
            reason = f"The run never closed. {cause}{self._keeping_error}"
            return Ending("incomplete", "never-closed", reason, _UNTRUSTED)
        if needs_receipt and self.receipt is None:
            return Ending(
                "incomplete",
                "no-receipt",
                "The run closed, but no broker would send its receipt.",
                "The owner can fetch it with `enclave broker receipt`.",
            )
        return None
