"""Where secrets' values come from."""

from typing import NamedTuple, Protocol

from attest.broker.core import Core
from attest.broker.store import Queries
from attest.broker.vault import Vault
from attest.errors import Refused


class SecretValue(NamedTuple):
    version: int
    value: bytes

    def __repr__(self) -> str:
        return f"SecretValue(version={self.version})"


class SecretSource(Protocol):
    """Asked only after policy has allowed the release. None means that there is no such secret.

    Raise Unavailable for an outage, which running agents outlast until their leases lapse.
    """

    async def version(self, agent: str, name: str, job: str | None) -> int | None: ...

    async def read(self, agent: str, name: str, job: str | None) -> SecretValue | None: ...


class ConfiguredSecrets:
    """What `enclave broker secret set` put in the store or, if the owner named one, Vault's."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def version(self, agent: str, name: str, job: str | None) -> int | None:
        found = await self._core.store.read(
            lambda db: self._core.settings(db).vault or _version(db, agent, name)
        )
        if not isinstance(found, Vault):
            return found
        latest = await found.version(agent, name)
        return latest.version if latest else None

    async def read(self, agent: str, name: str, job: str | None) -> SecretValue | None:
        def stored(db: Queries) -> SecretValue | None:
            if (version := _version(db, agent, name)) is None:
                return None
            return SecretValue(version, self._core.master.get(db, secret_label(agent, name)))

        found = await self._core.store.read(lambda db: self._core.settings(db).vault or stored(db))
        if not isinstance(found, Vault):
            return found
        latest = await found.read(agent, name)
        return SecretValue(*latest) if latest else None


def unset(agent: str, name: str) -> Refused:
    return Refused(
        "secret-not-set",
        f"The secret {agent}/{name} has no value.",
        f"Give it one with `enclave broker secret set {agent}/{name}`.",
    )


def secret_label(agent: str, name: str) -> str:
    return f"secret/{agent}/{name}"


def _version(db: Queries, agent: str, name: str) -> int | None:
    row = db.one(
        "SELECT version FROM secrets WHERE agent = ? AND name = ? AND present = 1", agent, name
    )
    return row[0] if row else None
