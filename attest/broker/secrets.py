"""Where secrets' values come from."""

from typing import NamedTuple, Protocol

from attest.broker.core import Core
from attest.broker.store import Queries
from attest.broker.vault import Vault
from attest.errors import Refused, Unavailable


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
        core = self._core
        found = await core.store.read(
            lambda db: core.settings(db).vault or _value(core, db, agent, name)
        )
        if not isinstance(found, Vault):
            return found
        latest = await found.read(agent, name)
        return SecretValue(*latest) if latest else None


def are_stored(core: Core, source: SecretSource) -> bool:
    """As last read. If so, the transaction that allows a release can look its secret up too."""
    return type(source) is ConfiguredSecrets and not core.has_vault


def stored_version(core: Core, db: Queries, agent: str, name: str) -> int:
    _require_no_vault(core, db)
    if (version := _version(db, agent, name)) is None:
        raise unset(agent, name)
    return version


def stored_value(core: Core, db: Queries, agent: str, name: str) -> SecretValue:
    _require_no_vault(core, db)
    if (secret := _value(core, db, agent, name)) is None:
        raise unset(agent, name)
    return secret


def unset(agent: str, name: str) -> Refused:
    return Refused(
        "secret-not-set",
        f"The secret {agent}/{name} has no value.",
        f"Give it one with `enclave broker secret set {agent}/{name}`.",
    )


def secret_label(agent: str, name: str) -> str:
    return f"secret/{agent}/{name}"


def _require_no_vault(core: Core, db: Queries) -> None:
    if core.settings(db).vault:
        raise Unavailable("The broker's source of secrets has just changed.", "Try again.")


def _value(core: Core, db: Queries, agent: str, name: str) -> SecretValue | None:
    if (version := _version(db, agent, name)) is None:
        return None
    return SecretValue(version, core.master.get(db, secret_label(agent, name)))


def _version(db: Queries, agent: str, name: str) -> int | None:
    row = db.one(
        "SELECT version FROM secrets WHERE agent = ? AND name = ? AND present = 1", agent, name
    )
    return row[0] if row else None
