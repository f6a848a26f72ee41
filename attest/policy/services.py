"""What grants let an agent serve and call. Pure."""

from collections.abc import Sequence

import msgspec

from attest.base.documents import Place
from attest.policy.model import Grant


class ServiceTerms(msgspec.Struct, frozen=True):
    """The sum of the grants that hold for one lease."""

    names: tuple[str, ...]
    callers: tuple[str, ...]
    public: bool
    calls: tuple[str, ...]

    @classmethod
    def of(cls, grants: Sequence[Grant]) -> "ServiceTerms":
        def union(key: str) -> tuple[str, ...]:
            return tuple(sorted({each for grant in grants for each in getattr(grant, key)}))

        public = any(grant.public for grant in grants)
        return cls(union("names"), union("callers"), public, union("calls"))

    @property
    def serves(self) -> bool:
        return self.public or bool(self.callers)


def check_names(grants: Sequence[Grant], place: Place) -> None:
    """Note each name that two agents have, or that is a relayed host's."""
    relayed = {host for grant in grants for rule in grant.relay.values() for host in rule.hosts}
    owners: dict[str, str] = {}
    for index, grant in enumerate(grants):
        for name in grant.names:
            if name in relayed:
                cause = f"The policy relays a secret to {name}, so no agent may answer as it."
                (place / index / "names").fault(cause, "Give the service another name.")
            elif (owner := owners.setdefault(name, grant.agent)) != grant.agent:
                (place / index / "names").fault(
                    f"{name} is the agent {owner}'s, and {grant.agent} cannot have it too.",
                    f"Choose another name, or first take it out of {owner}'s grants.",
                )
