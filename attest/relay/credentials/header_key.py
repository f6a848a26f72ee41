"""A static key in a header, as in `Authorization: Bearer KEY` or `X-Api-Key: KEY`."""

import re
from typing import ClassVar, Self

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context
from attest.relay.screening import DROPPED, Head, Screened, check_header

MAX_KEY_BYTES = 4096

# Narrow on purpose: servers store and quote other headers, and could so return the key later.
_USUAL_HEADER = re.compile(
    "authorization|ocp-apim-subscription-key"
    "|(x-)?([a-z0-9]+-)?(apikey|(api|auth|access|private|subscription)-(key|token))"
)
# Not Basic, which a server decodes, and might then quote in a form that nothing scrubs.
_SCHEME = re.compile("((bearer|token|key|api-?key|bot) )?", re.IGNORECASE)


class HeaderKey:
    """The `CredentialKind` that puts the key exactly where the agent put its token."""

    place: ClassVar[str] = "in a header"

    def __init__(self, header: str, value: str, token: str) -> None:
        self._header, self._value, self.token = header, value, token
        self._scheme, _, self._rest = value.partition(token)

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return True  # the default kind

    @staticmethod
    def placeholder(token: str) -> str:
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        for name, value in head.headers:
            if found := TOKEN.search(value):
                return cls(name, value, found[0])
        return None

    def remove_token(self, head: Head) -> Head:
        check_header(self._header, self._value)
        if self._rest or not _SCHEME.fullmatch(self._scheme) or self._header.lower() in DROPPED:
            raise _misplaced("The lease token must stand alone, or after a word like Bearer.")
        others = list(head.headers)
        others.remove((self._header, self._value))
        return head._replace(headers=others)

    def check(self, rule: RelayRule) -> None:
        name = self._header.lower()
        if not (name == rule.header if rule.header else _USUAL_HEADER.fullmatch(name)):
            raise _misplaced(f"The key may not go in the header {self._header:.64}.")

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        value = context.secret.strip()
        if len(value) > MAX_KEY_BYTES or not re.fullmatch(b"[!-~]+", value):
            raise Refused(
                "unusable-secret",
                f"The secret {context.name} cannot stand in a header.",
                f"A relayed key is one word of ASCII, of up to {MAX_KEY_BYTES:,} bytes.",
            )
        key = value.decode()
        headers = [*request.headers, (self._header, self._scheme + key)]
        return Authorised(request._replace(headers=headers), {key: self._scheme})


def _misplaced(cause: str) -> Refused:
    return Refused(
        "token-misplaced",
        cause,
        "Send it in Authorization or X-Api-Key, or in the header that the relay's `header` names.",
    )
