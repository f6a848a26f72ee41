"""The broker's own numbers for the values that it finds in Vault.

A guest takes a secret again only when its number changes, and Vault's numbers start again with each
engine and whenever a secret's metadata is deleted. So a value gets Vault's number only if that is
higher than any that the secret has had here, in the store or in Vault. Otherwise it gets the next.
"""

import msgspec

from attest.broker.store.schema import Queries, put_setting, setting
from attest.broker.store.secrets import secret_version
from attest.broker.vault import Version

_REMEMBERED = 8  # values of one secret, so that a slow read of an older one is given no new number


def recorded_number(db: Queries, agent: str, name: str, found: Version) -> int | None:
    """The number that this value was given, if it has one."""
    return _numbers(db, agent, name).get(_key(found))


def number_of(db: Queries, agent: str, name: str, found: Version) -> int:
    """The number that this value has, or would be given now."""
    recorded = recorded_number(db, agent, name, found)
    return recorded or max(found.version, highest_number(db, agent, name) + 1)


def remember(db: Queries, agent: str, name: str, found: Version, number: int) -> None:
    """Give this value its number for good."""
    numbers = [*_numbers(db, agent, name).items(), (_key(found), number)][-_REMEMBERED:]
    put_setting(db, _setting_name(agent, name), msgspec.json.encode(dict(numbers)).decode())


def highest_number(db: Queries, agent: str, name: str) -> int:
    """The highest version that the secret has had from any source, or 0."""
    stored = secret_version(db, agent, name, erased=True) or 0
    return max([stored, *_numbers(db, agent, name).values()])


def _numbers(db: Queries, agent: str, name: str) -> dict[str, int]:
    text = setting(db, _setting_name(agent, name)) or "{}"
    return msgspec.json.decode(text, type=dict[str, int])


def _setting_name(agent: str, name: str) -> str:
    return f"vault-versions/{agent}/{name}"


def _key(found: Version) -> str:
    """The time of writing, to the microsecond, tells apart two values with one number in Vault."""
    return f"{found.version} {found.created_time.isoformat()}"
