"""How a run closed, as far as the runner can tell. Only the broker's signature makes it closed."""

from attest.errors import Refused
from attest.identity import BrokerIdentity
from enclave.denials.events import as_text
from enclave.run import control
from enclave.run.report import Ending

_UNTRUSTED = "Trust no output of it. `enclave broker audit` lists such runs."


class Closure:
    def __init__(self, broker: BrokerIdentity) -> None:
        self._broker = broker
        self.countersignature = ""
        self.receipt: bytes | None = None
        self._failures: list[str] = []
        self._unclosed: control.Unclosed | None = None

    def accept(self, countersignature: str, lease: str | None) -> None:
        from attest.wire import keys, statements  # not before the launch: see enclave/host.py

        key = keys.from_jwk(self._broker.statement_key)
        try:
            claims = statements.verify(statements.CLOSED, countersignature, key)
        except ValueError as error:
            raise Refused("bad-closing", f"The runner refuses this close: {error}.") from None
        if claims["lease"] != lease:
            raise Refused("bad-closing", "The runner refuses this close: it is another run's.")
        self.countersignature, self._failures = countersignature, claims["failures"]
        self._unclosed = None  # the broker came back

    def note(self, unclosed: control.Unclosed) -> None:
        self._unclosed = unclosed

    @property
    def trouble(self) -> str:
        """What the guest says went wrong at the end. The agent can forge that."""
        return as_text(self._unclosed.cause if self._unclosed else " ".join(self._failures))

    def fault(self, *, needs_closing: bool, needs_receipt: bool) -> Ending | None:
        """Why a run that its agent ended must not pass for a clean one."""
        told = self._unclosed
        if told and told.refused:
            return Ending("lease-lost", as_text(told.code), self.trouble, observer="guest")
        if self._failures or (told and not told.whole):
            return Ending("incomplete", "closing-failed", self.trouble, observer="guest")
        if needs_closing and not self.countersignature:
            cause = self.trouble or "Its guest ended without a closing statement."
            return Ending(
                "incomplete", "never-closed", f"The run never closed. {cause}", _UNTRUSTED
            )
        if needs_receipt and self.receipt is None:
            return Ending(
                "incomplete",
                "no-receipt",
                "The run closed, but no broker would send its receipt.",
                "The owner can fetch it with `enclave broker receipt`.",
            )
        return None
