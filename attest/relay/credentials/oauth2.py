"""An OAuth 2.0 client's secret (RFC 6749 section 4.4), as for Microsoft Entra.

The agent's placeholder serves both as its client secret and as its access token.
"""

import base64
import re
from typing import ClassVar, Self
from urllib.parse import quote_plus

from attest.base.net.relayed import TOKEN, RelayRule
from attest.relay.access_tokens import TokenRequest
from attest.relay.credentials.kind import Authorised, Context, with_header, without_header
from attest.relay.screening import Head, Screened
from attest.relay.scrubbing import unless_ordinary

_BEARER = re.compile(rf"(?i:bearer) ({TOKEN.pattern})\.oauth2")


class OAuth2:
    """Replaces the placeholder with an access token that the relay got for itself."""

    place: ClassVar[str] = "in a token request, or whole in Authorization, after Bearer"

    def __init__(self, token: str) -> None:
        self.token = token

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "oauth2"

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        return access_placeholder(token, rule)

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        found = _BEARER.fullmatch(head.authorization)
        return cls(found[1]) if found else None

    def remove_token(self, head: Head) -> Head:
        return without_header(head, "Authorization")

    def check(self, rule: RelayRule) -> None:
        """There is only one place for it."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        rule, secret = context.rule, context.word(spaces=True)

        def ask() -> TokenRequest:
            form = {"grant_type": "client_credentials"} | (
                {"scope": rule.scope} if rule.scope else {}
            )
            client = rule.client_id or ""
            if rule.client_auth == "post":
                return TokenRequest(form | {"client_id": client, "client_secret": secret})
            pair = f"{quote_plus(client)}:{quote_plus(secret)}"  # RFC 6749 section 2.3.1
            basic = f"Basic {base64.b64encode(pair.encode()).decode()}"
            return TokenRequest(form, [("Authorization", basic)])

        token, forget = await context.tokens.get(rule, context.name, context.secret, ask)
        request = with_header(request, "Authorization", f"Bearer {token}")
        return Authorised(request, {token: "Bearer "} | unless_ordinary(secret), on_rejected=forget)


def access_placeholder(token: str, rule: RelayRule) -> str:
    """What the agent takes for an access token. Its ending tells the relay which kind it is."""
    return f"{token}.{rule.kind}"
