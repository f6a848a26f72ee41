"""A Google service account's key, spent as an access token (RFC 7523).

The agent gets a service-account file with a worthless key, and the lease token as that key's id.
Whatever its SDK signs, an assertion or a self-signed access token, then names the token.
"""

import re
import time
from functools import cache
from typing import ClassVar, Literal, Self

import jwt
import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.access_tokens import TokenRequest
from attest.relay.credentials.kind import (
    Authorised,
    Context,
    read_fields,
    with_header,
    without_header,
)
from attest.relay.screening import Head, Screened

_BEARER = re.compile(rf"(?i:bearer) (?:({TOKEN.pattern})\.google|(eyJ[\w.-]+))")
_ASSERTION_SECONDS = 3600  # the longest that Google takes
_WHAT = "a Google service account's key, in JSON"


class _Account(msgspec.Struct):
    type: Literal["service_account"]
    client_email: str
    private_key: str
    private_key_id: str = ""
    project_id: str = ""


class Google:
    """Replaces the placeholder with an access token that the relay got for itself."""

    place: ClassVar[str] = "in what Google's libraries make of its service-account file"

    def __init__(self, token: str) -> None:
        self.token = token

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "google"

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        """Only the project's id is the real one, since SDKs put it into their paths."""
        account = {
            "type": "service_account",
            "project_id": read_fields(secret, _Account, name, _WHAT).project_id,
            "private_key_id": token,
            "private_key": _worthless_key(),
            "client_email": "agent@enclave-relay.invalid",
            "token_uri": rule.token_url,
        }
        return msgspec.json.encode(account).decode()

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        found = _BEARER.fullmatch(head.authorization)
        token = found and (found[1] or token_in_jwt(found[2]))
        return cls(token) if token else None

    def remove_token(self, head: Head) -> Head:
        return without_header(head, "Authorization")

    def check(self, rule: RelayRule) -> None:
        """There is only one place for it."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        rule, name, secret, *_ = context
        token, forget = await context.tokens.get(rule, name, secret, lambda: _ask(context))
        request = with_header(request, "Authorization", f"Bearer {token}")
        return Authorised(request, {token: "Bearer "}, on_rejected=forget)


def token_in_jwt(text: str) -> str | None:
    """The lease token that a JWT names as its key. Its signature means nothing."""
    try:
        key_id = jwt.get_unverified_header(text).get("kid", "")
    except (jwt.InvalidTokenError, RecursionError):
        return None
    return key_id if TOKEN.fullmatch(key_id) else None


def _ask(context: Context) -> TokenRequest:
    """The rule says where the assertion goes, and not the file's own `token_uri`."""
    rule, now = context.rule, int(time.time())
    account = read_fields(context.secret, _Account, context.name, _WHAT)
    claims = {"iss": account.client_email, "scope": rule.scope, "aud": rule.token_url}
    claims |= {"sub": rule.subject} if rule.subject else {}
    times = {"iat": now, "exp": now + _ASSERTION_SECONDS}
    header = {"kid": account.private_key_id} if account.private_key_id else {}
    try:
        assertion = jwt.encode(claims | times, account.private_key, "RS256", header)
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise Refused(
            "unusable-secret",
            f"The private_key in the secret {context.name} is no RSA key in PEM.",
            "The owner can set the secret to the file as Google issued it.",
        ) from None
    grant = "urn:ietf:params:oauth:grant-type:jwt-bearer"
    return TokenRequest({"grant_type": grant, "assertion": assertion})


@cache
def _worthless_key() -> str:
    """No one trusts it. Google's libraries only need something to sign with."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*form, serialization.NoEncryption()).decode()
