"""Where secrets' values come from: the broker's store, or Vault.

A guest takes a secret again only when its number changes, and Vault's numbers start again with each
engine and whenever a secret's metadata is deleted. So a value gets Vault's number only if that is
higher than any that the secret has had here, in the store or in Vault. Otherwise it gets the next.
"""

from typing import Protocol

import msgspec

from attest.broker.core import Core
from attest.broker.store.schema import Queries, json_text, put_setting, setting
from attest.broker.store.secrets import SecretValue, secret_value, secret_version
from attest.broker.vault import Vault, Version
from attest.errors import Refused, Unavailable

_NUMBERS = "vault-versions/{}/{}"  # a setting for each agent and secret
_REMEMBERED = 8  # values of one secret, so that a slow read of an older one is given no new number


class SecretSource(Protocol):
    """Asked only after policy has allowed the release. None means that there is no such secret.

    Raise Unavailable for an outage, which running agents outlast until their leases lapse.
    """

    async def version(self, agent: str, name: str, job: str | None) -> int | None:
        """A number that changes whenever the value does. It is asked at every attestation."""

    async def read(self, agent: str, name: str, job: str | None) -> SecretValue | None:
        """The current value, with its version."""


class ConfiguredSecrets:
    """What `enclave broker secret set` put in the store or, if the owner named one, Vault's."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def version(self, agent: str, name: str, job: str | None) -> int | None:
        found = await self._core.store.read(
            lambda db: self._core.settings(db).vault or secret_version(db, agent, name)
        )
        if not isinstance(found, Vault):
            return found
        return await self._number(found, agent, name, await found.version(agent, name))

    async def read(self, agent: str, name: str, job: str | None) -> SecretValue | None:
        core = self._core
        found = await core.store.read(
            lambda db: core.settings(db).vault or secret_value(db, core.master, agent, name)
        )
        if not isinstance(found, Vault):
            return found
        latest = await found.read(agent, name)
        number = await self._number(found, agent, name, latest[0] if latest else None)
        return SecretValue(number, latest[1]) if latest and number else None

    async def _number(
        self, vault: Vault, agent: str, name: str, found: Version | None
    ) -> int | None:
        """Our number for what Vault has answered, unless the owner has changed source meanwhile."""
        core = self._core

        def look_up(db: Queries) -> int | None:
            require_source(core, db, vault)
            return _numbers(db, agent, name).get(_key(found)) if found else None

        if (known := await core.store.read(look_up)) or found is None:
            return known

        def assign(db: Queries) -> int:
            if known := look_up(db):
                return known
            number = number_of(db, agent, name, found)
            numbers = [*_numbers(db, agent, name).items(), (_key(found), number)][-_REMEMBERED:]
            put_setting(db, _NUMBERS.format(agent, name), json_text(dict(numbers)))
            about = {"agent": agent, "name": name, "version": number}
            in_vault = {"vault_version": found.version, "written": found.created_time.isoformat()}
            core.record(db, "broker", "vault-secret", about | in_vault)
            return number

        return await core.store.write(assign)


def are_stored(core: Core, source: SecretSource) -> bool:
    """Whether values come from the store, so that one transaction can judge and read them."""
    return type(source) is ConfiguredSecrets and not core.has_vault


def stored_version(core: Core, db: Queries, agent: str, name: str) -> int:
    """The version of a secret in the store, or a refusal."""
    require_source(core, db, None)
    if (version := secret_version(db, agent, name)) is None:
        raise unset(agent, name)
    return version


def stored_value(core: Core, db: Queries, agent: str, name: str) -> SecretValue:
    """The value of a secret in the store, or a refusal."""
    require_source(core, db, None)
    if (secret := secret_value(db, core.master, agent, name)) is None:
        raise unset(agent, name)
    return secret


def unset(agent: str, name: str) -> Refused:
    """The refusal for a secret that has no value."""
    return Refused(
        "secret-not-set",
        f"The secret {agent}/{name} has no value.",
        f"Give it one with `enclave broker secret set {agent}/{name}`.",
    )


def require_source(core: Core, db: Queries, vault: Vault | None) -> None:
    """Raise Unavailable unless secrets still come from `vault`, or for None from the store."""
    current = core.settings(db).vault
    if (current and current.source) != (vault and vault.source):
        raise Unavailable("The broker's source of secrets has just changed.", "Try again.")


def number_of(db: Queries, agent: str, name: str, found: Version) -> int:
    """The number that this value has, or would be given now."""
    recorded = _numbers(db, agent, name).get(_key(found))
    return recorded or max(found.version, highest_number(db, agent, name) + 1)


def highest_number(db: Queries, agent: str, name: str) -> int:
    """The highest version that the secret has had from any source, or 0."""
    stored = secret_version(db, agent, name, erased=True) or 0
    return max([stored, *_numbers(db, agent, name).values()])


def _numbers(db: Queries, agent: str, name: str) -> dict[str, int]:
    text = setting(db, _NUMBERS.format(agent, name)) or "{}"
    return msgspec.json.decode(text, type=dict[str, int])


def _key(found: Version) -> str:
    """The time of writing, to the microsecond, tells apart two values with one number in Vault."""
    return f"{found.version} {found.created_time.isoformat()}"
