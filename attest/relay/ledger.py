"""What the relay needs from the broker: to authorise a token, charge a budget and record a call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.relay import choosing
from attest.relay.credentials.kind import CredentialKind
from attest.relay.meaning.purchase import Purchase
from attest.relay.meaning.terms import Terms
from attest.relay.screening import Screened


@dataclass
class Call:
    """What the relay knows of one call. The relay fills it in, and the ledger reads it."""

    peer: str
    host: str
    credential: CredentialKind
    request: Screened | None = None  # once it has passed screening
    sent: int = 0  # bytes of body
    received: int = 0
    version: int | None = None  # of the secret, once that has been sent
    status: int | None = None  # the upstream's
    refusal: Refused | None = None
    purchase: Purchase = field(default_factory=Purchase)
    _chosen: tuple[list[RelayRule], RelayRule] | None = None  # from these rules, this one

    def choose_rule(self, rules: Sequence[RelayRule]) -> RelayRule:
        """The first rule that allows this call, or else a refusal."""
        assert self.request  # noqa: S101 (for the type checker)
        # An open call is checked several times a second, and a long path is slow to judge.
        if not self._chosen or self._chosen[0] != [*rules]:
            self._chosen = [*rules], choosing.choose_rule(self.request, self.credential, rules)
        return self._chosen[1]


class Secret(NamedTuple):
    """A secret's current value. `name` is AGENT/NAME."""

    name: str
    version: int
    value: bytes


class Entry(Protocol):
    """One call's place in the ledger. Each method raises Refused if the call may not go on."""

    @property
    def lease(self) -> str:
        """The id of the lease that the call's token belongs to."""

    @property
    def account(self) -> Hashable:
        """Equal for calls that spend the same budget."""

    @property
    def holder(self) -> Hashable:
        """Equal for calls to which the same rules apply."""

    async def terms(self) -> Terms:
        """What the rules say of what the call may buy. `admit` judges by the rules as they are."""

    async def tokens_left(self, wanted: int) -> int | None:
        """What the budget has left, were the calls in progress to use nothing."""

    async def hold(self, text: str, *, is_retry: bool) -> None:
        """Ask the owner to approve the request, unless this run has asked already."""

    async def is_approved(self) -> bool:
        """False while the owner has not answered what `hold` asked."""

    async def admit(self, length: int) -> RelayRule:
        """Choose the rule, charge a request, `length` bytes and the reserve, and record the call.

        It is all durable on return, and any approval is used up.
        """

    async def read_secret(self) -> Secret:
        """Read the secret afresh."""

    async def charge(self, size: int) -> None:
        """Return once `size` bytes are paid for, beyond those that the call has counted."""

    async def charge_request(self) -> None:
        """Return once one more request is paid for: a message from the agent on a WebSocket."""

    async def current_rules(self) -> Sequence[RelayRule]:
        """The rules that hold now, if the lease is still in good standing."""

    def apply(self, rules: Sequence[RelayRule]) -> RelayRule:
        """Put the call under these rules and their budgets, and return the one that allows it."""

    async def record_refusal(self) -> None:
        """Record a call that was never admitted."""

    def record_end(self) -> None:
        """Queue an admitted call's refund and last record for the ledger's next `flush`."""


class Ledger(Protocol):
    """Leases, budgets and records, as the broker keeps them for the relay."""

    async def authorise(self, call: Call) -> Entry:
        """Find the lease and the secret that the call's token stands for, or raise Refused."""

    async def record_unauthenticated(self, peer: str, refusal: Refused) -> None:
        """Record the refusal of a caller that showed no known token."""

    async def flush(self) -> None:
        """Write the refunds and last records of the calls that have ended."""
