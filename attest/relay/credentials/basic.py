"""A password in HTTP Basic authentication (RFC 7617), as for git over HTTPS."""

import base64
from typing import ClassVar, Self

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context, with_header, without_header
from attest.relay.screening import Head, Screened

_MAX_USER = 256


class Basic:
    """The secret is the password alone. The user name is the agent's, unless the rule fixes it."""

    place: ClassVar[str] = "in the password of HTTP Basic authentication"

    def __init__(self, user: str, token: str) -> None:
        self._user, self.token = user, token

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "basic"

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        user, _, password = head.basic.partition(":")
        return cls(user, password) if TOKEN.fullmatch(password) else None

    def remove_token(self, head: Head) -> Head:
        user = self._user
        if len(user) > _MAX_USER or not user.isprintable() or TOKEN.search(user):
            raise Refused(
                "token-misplaced",
                "The user name is too long, is not printable, or holds a lease token.",
                "Send the token as the password alone.",
            )
        return without_header(head, "Authorization")

    def check(self, rule: RelayRule) -> None:
        """There is only one place for it."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        password = context.word(spaces=True)
        user = self._user if context.rule.user is None else context.rule.user
        encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
        request = with_header(request, "Authorization", f"Basic {encoded}")
        return Authorised(request, {password: ":", encoded: "Basic "})
