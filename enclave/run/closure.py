"""How a run closed, as far as the runner can tell. Only the broker's signature makes it closed."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from attest.errors import Problem, Refused
from attest.identity import BrokerIdentity
from enclave.contract.messages import Unclosed
from enclave.events.events import one_line
from enclave.events.report import Ending

_UNTRUSTED = "Trust no output of it. `enclave broker audit` lists such runs."
_JWS = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)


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
        from attest.wire import keys, statements  # these import `cryptography`, which is slow

        key = keys.from_jwk(self._broker.statement_key)
        try:
            claims = statements.verify(statements.CLOSED, countersignature, key)
        except ValueError as error:
            raise Refused("bad-closing", f"The runner refuses this close: {error}.") from None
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
