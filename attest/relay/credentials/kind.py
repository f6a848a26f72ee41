"""What the relay asks of each kind of credential."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol, Self

from attest.base.net.relayed import RelayRule
from attest.relay.body import Body
from attest.relay.screening import Head, Screened


class Context(NamedTuple):
    """What a kind may use to authorise one request."""

    rule: RelayRule
    name: str  # AGENT/NAME. Errors may quote this, but never the secret.
    secret: bytes
    body: Body


class Authorised(NamedTuple):
    """A request with the real credential in it, and what to scrub from the response."""

    request: Screened
    # The secret and each value derived from it, mapped to the text before it in the request.
    scrub: Mapping[str, str]


class CredentialKind(Protocol):
    """One way in which a secret authorises requests. An instance serves one request."""

    place: ClassVar[str]  # completes "The request carries no lease token ..."
    token: str  # the lease token that the request carries

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        """Whether the rule's secret is of this kind."""

    @staticmethod
    def placeholder(token: str) -> str:
        """What the agent is given in place of the secret."""

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        """Find a lease token where clients put this kind of credential. Refuse nothing yet."""

    def remove_token(self, head: Head) -> Head:
        """The request without the placeholder. Raise Refused if that was sent in an unsafe form."""

    def check(self, rule: RelayRule) -> None:
        """Raise Refused unless the rule lets the secret go where the placeholder was."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        """Put the credential into the request."""
