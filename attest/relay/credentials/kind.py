"""What the relay asks of each kind of credential, and what the kinds have in common."""

import re
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import msgspec

from attest.base.net.relayed import RelayRule
from attest.base.text import decode
from attest.errors import Refused
from attest.relay.access_tokens import AccessTokens
from attest.relay.body import Body
from attest.relay.screening import Head, Screened, other_credential

MAX_KEY_BYTES = 4096

_Fields = TypeVar("_Fields")


class Context(NamedTuple):
    """What a kind may use to authorise one request."""

    rule: RelayRule
    name: str  # AGENT/NAME. Errors may quote this, but never the secret.
    secret: bytes
    body: Body
    tokens: AccessTokens

    def word(self, *, spaces: bool = False) -> str:
        """The secret, as text that can stand in a request's head."""
        value = self.secret.strip()
        if len(value) > MAX_KEY_BYTES or not re.fullmatch(
            b"[ -~]+" if spaces else b"[!-~]+", value
        ):
            what = "one line" if spaces else "one word"
            raise Refused(
                "unusable-secret",
                f"The secret {self.name} cannot stand in a request.",
                f"It must be {what} of ASCII, of up to {MAX_KEY_BYTES:,} bytes.",
            )
        return value.decode()


class Authorised(NamedTuple):
    """A request with the real credential in it, and what to scrub from the response."""

    request: Screened
    # The secret and each value derived from it, mapped to the text before it in the request.
    scrub: Mapping[str, str]
    # Whether a successful response is a stored object, which may be partial or compressed.
    stored: bool = False
    on_rejected: Callable[[], None] | None = None  # called if the upstream answers 401


class CredentialKind(Protocol):
    """One way in which a secret authorises requests. An instance serves one request."""

    place: ClassVar[str]  # completes "This lease token belongs ..."
    token: str  # the lease token that the request carries

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        """Whether the rule's secret may be spent as this kind."""

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        """What the agent is given in place of the secret. Raise Refused if that is unusable."""

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        """Find a lease token where clients put this kind of credential. Refuse nothing yet."""

    def remove_token(self, head: Head) -> Head:
        """The request without the placeholder. Raise Refused if that was sent in an unsafe form."""

    def check(self, rule: RelayRule) -> None:
        """Raise Refused unless the rule lets the secret go where the placeholder was."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        """Put the credential into the request."""


def without_header(head: Head, name: str) -> Head:
    """Take out the header that holds a placeholder. A second of that name is another credential."""
    others = [(each, value) for each, value in head.headers if each.lower() != name.lower()]
    if len(others) < len(head.headers) - 1:
        raise other_credential(f"a second header {name:.64}")
    return head._replace(headers=others)


def with_header(request: Screened, name: str, value: str) -> Screened:
    """The request with one more header."""
    return request._replace(headers=[*request.headers, (name, value)])


def read_fields(secret: bytes, shape: type[_Fields], name: str, what: str) -> _Fields:
    """A secret that is a JSON object. The parser's error is left out, since it can quote that."""
    try:
        return msgspec.json.decode(decode(secret), type=shape)
    except (ValueError, RecursionError):
        raise Refused(
            "unusable-secret", f"The secret {name} is not {what}.", "The owner can set it to that."
        ) from None
