"""The secrets that the store holds. Their values are encrypted under the master key."""

from typing import NamedTuple

import msgspec

from attest.broker.store.encryption import MasterKeys
from attest.broker.store.schema import Queries


class SecretStatus(msgspec.Struct, frozen=True):
    """A secret, without its value."""

    agent: str
    name: str
    version: int
    changed: float
    vault_version: int | None = None  # Vault's own number, which may be lower


class SecretValue(NamedTuple):
    """A secret's value, which its `repr` never shows."""

    version: int
    value: bytes

    def __repr__(self) -> str:
        return f"SecretValue(version={self.version})"


def put_secret(db: Queries, master: MasterKeys, new: SecretStatus, value: bytes) -> None:
    """Store a value, in place of any earlier one."""
    key = {"agent": new.agent, "name": new.name}
    db.put("secrets", key, version=new.version, changed=new.changed, present=1)
    master.put(db, _label(new.agent, new.name), value)


def erase_secret(db: Queries, master: MasterKeys, agent: str, name: str) -> None:
    """The row stays, so that a version number is never used for two values."""
    db.run("UPDATE secrets SET present = 0 WHERE agent = ? AND name = ?", agent, name)
    master.delete(db, _label(agent, name))


def secret_version(db: Queries, agent: str, name: str, *, erased: bool = False) -> int | None:
    """The version of the secret's value. With `erased`, a deleted value counts too."""
    row = db.one("SELECT version, present FROM secrets WHERE agent = ? AND name = ?", agent, name)
    return row[0] if row and (row[1] or erased) else None


def secret_value(db: Queries, master: MasterKeys, agent: str, name: str) -> SecretValue | None:
    """Decrypt a secret, if it has a value."""
    version = secret_version(db, agent, name)
    return None if version is None else SecretValue(version, master.get(db, _label(agent, name)))


def list_secrets(db: Queries) -> list[SecretStatus]:
    """Those that have a value."""
    sql = "SELECT agent, name, version, changed FROM secrets WHERE present = 1 ORDER BY 1, 2"
    return [SecretStatus(*row) for row in db.all(sql)]


def secret_versions(db: Queries) -> dict[tuple[str, str], int]:
    """Every secret's version by agent and name, with 0 for one that is deleted."""
    rows = db.all("SELECT agent, name, version, present FROM secrets")
    return {(agent, name): version if present else 0 for agent, name, version, present in rows}


def _label(agent: str, name: str) -> str:
    return f"secret/{agent}/{name}"
