"""A static key in the URL, as in `?key=KEY`."""

import re
from typing import ClassVar, Self
from urllib.parse import quote

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context
from attest.relay.screening import Head, Screened, other_credential, parameter_names

_PARAMETER = re.compile(f"([A-Za-z0-9_.-]{{1,64}})=({TOKEN.pattern})")


class QueryKey:
    """Only a rule with `query` allows this, because servers log their URLs."""

    place: ClassVar[str] = "in the query parameter that the relay's `query` names"

    def __init__(self, name: str, token: str) -> None:
        self._name, self.token = name, token

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "key" and rule.query is not None

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        found = next(filter(None, map(_PARAMETER.fullmatch, head.parameters)), None)
        return cls(found[1], found[2]) if found else None

    def remove_token(self, head: Head) -> Head:
        head = head.without_parameter(f"{self._name}={self.token}")
        if self._name.lower() in parameter_names(head.target.partition("?")[2]):
            raise other_credential(f"a second parameter {self._name}")
        return head

    def check(self, rule: RelayRule) -> None:
        if self._name != rule.query:
            raise Refused(
                "token-misplaced",
                f"The key may not go in the query parameter {self._name}.",
                f"Send it as {rule.query}.",
            )

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        key = context.word()
        before = f"{request.query}&" if request.query.strip("?") else "?"
        query = f"{before}{self._name}={quote(key, safe='')}"
        return Authorised(request._replace(query=query), {key: f"{self._name}="})
