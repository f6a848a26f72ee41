"""A static key in a header, as in `Authorization: Bearer KEY` or `X-Api-Key: KEY`."""

import re
from typing import ClassVar, Self

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context, with_header, without_header
from attest.relay.screening import DROPPED, Head, Headers, Screened, check_header

# Narrow on purpose: servers store and quote other headers, and could so return the key later.
_USUAL_HEADER = re.compile(
    "authorization|ocp-apim-subscription-key"
    "|(x-)?([a-z0-9]+-)?(apikey|(api|auth|access|private|subscription)-(key|token))"
)
# Not Basic, which a server decodes, and might then quote in a form that nothing scrubs.
_SCHEME = re.compile("((bearer|token|key|api-?key|bot) )?", re.IGNORECASE)


class HeaderKey:
    """Puts the key exactly where the agent put its token. Some clients use two headers at once."""

    place: ClassVar[str] = "in a header"

    def __init__(self, token: str, headers: Headers) -> None:
        self.token, self._headers = token, headers

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "key" and bool(rule.header or not rule.query)

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        for _, value in head.headers:
            if found := TOKEN.search(value):
                return cls(found[0], [each for each in head.headers if found[0] in each[1]])
        return None

    def remove_token(self, head: Head) -> Head:
        for name, value in self._headers:
            check_header(name, value)
            scheme, _, rest = value.partition(self.token)
            if rest or not _SCHEME.fullmatch(scheme) or name.lower() in DROPPED:
                raise _misplaced("The lease token must stand alone, or after a word like Bearer.")
            head = without_header(head, name)
        return head

    def check(self, rule: RelayRule) -> None:
        for header, _ in self._headers:
            name = header.lower()
            if not (name == rule.header if rule.header else _USUAL_HEADER.fullmatch(name)):
                raise _misplaced(f"The key may not go in the header {header:.64}.")

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        key, schemes = context.word(), []
        for name, value in self._headers:
            schemes.append(value.removesuffix(self.token))
            request = with_header(request, name, schemes[-1] + key)
        return Authorised(request, {key: max(schemes)})


def _misplaced(cause: str) -> Refused:
    return Refused(
        "token-misplaced",
        cause,
        "Send it in Authorization or X-Api-Key, or in the header that the relay's `header` names.",
    )
