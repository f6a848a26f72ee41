"""What the relay answers itself: an SDK's steps towards an access token. No I/O.

None of the agent's request goes on. The real token request is made from the rule alone.
"""

import re
from collections.abc import Sequence
from urllib.parse import parse_qs, unquote

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials import kind_for
from attest.relay.credentials.google import token_in_jwt
from attest.relay.credentials.oauth2 import access_placeholder
from attest.relay.screening import Head

MAX_TOKEN_REQUEST_BYTES = 16 * 1024
_STATED_LIFETIME = 3600  # the lease decides; this only tells the SDK when to ask again
_DISCOVERY = re.compile(r"/([\w.-]{1,256})/v2\.0/\.well-known/openid-configuration", re.ASCII)


def discovery(head: Head) -> dict[str, str] | None:
    """Entra's OpenID configuration, for which MSAL asks with no token. It holds only the URL."""
    host = ",".join(head.values("host"))
    found = _DISCOVERY.fullmatch(head.target)
    if head.method != "GET" or not found or host.partition(":")[0].lower() != head.server_name:
        return None
    tenant = f"https://{host}/{found[1]}"
    return {
        "issuer": f"{tenant}/v2.0",
        "authorization_endpoint": f"{tenant}/oauth2/v2.0/authorize",
        "token_endpoint": f"{tenant}/oauth2/v2.0/token",
    }


def stray_token(head: Head, body: bytes) -> str | None:
    """A lease token that is in no kind's place: a token request's, or one that was misplaced."""
    text = body.decode("latin-1")
    for place in (head.basic, text, unquote(head.target), *(name for name, _ in head.headers)):
        if found := TOKEN.search(place):
            return found[0]
    return token_in_jwt(parse_qs(text).get("assertion", [""])[0])


def token_reply(head: Head, token: str, rules: Sequence[RelayRule]) -> dict[str, object]:
    """The answer to a request with a `stray_token`: a placeholder, if it asks where a rule says."""
    asked = head.server_name, f"{head.method} {head.target.partition('?')[0]}".lower()
    for rule in rules:
        if (endpoint := rule.token_endpoint) and asked == (
            endpoint.host,
            endpoint.allow[0].lower(),
        ):
            placeholder = access_placeholder(token, rule)
            times = {"expires_in": _STATED_LIFETIME}
            return {"access_token": placeholder, "token_type": "Bearer", **times}
    if url := rules[0].token_url:
        raise Refused(
            "token-misplaced",
            f"This secret's token requests go to {url}.",
            "Give the SDK that endpoint, or the owner can change `token_url`.",
        )
    raise Refused("token-misplaced", f"This lease token belongs {kind_for(rules[0]).place}.")
