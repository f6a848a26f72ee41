"""What governs access: every version of the policy, admin credentials, and the keys of tokens."""

import json
from typing import Any

import msgspec

from attest.broker.store.encryption import digest
from attest.broker.store.schema import Queries, mark_changed
from attest.errors import BadInput


class CredentialStatus(msgspec.Struct, frozen=True):
    """An admin credential, without its token."""

    name: str
    read_only: bool
    created: float


def add_credential(db: Queries, new: CredentialStatus, token: str) -> bool:
    """Return False if the name is taken."""
    row = (new.name, digest(token), int(new.read_only), new.created)
    return bool(db.run("INSERT INTO credentials VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row))


def remove_credential(db: Queries, name: str) -> bool:
    """Return whether there was one."""
    return bool(db.run("DELETE FROM credentials WHERE name = ?", name))


def list_credentials(db: Queries) -> list[CredentialStatus]:
    """All of them, by name."""
    rows = db.all("SELECT name, read_only, created FROM credentials ORDER BY name")
    return [CredentialStatus(name, bool(limited), created) for name, limited, created in rows]


def find_credential(db: Queries, token: str) -> CredentialStatus | None:
    """The credential that has this bearer token."""
    row = db.one("SELECT name, read_only, created FROM credentials WHERE digest = ?", digest(token))
    return CredentialStatus(row[0], bool(row[1]), row[2]) if row else None


def publish_token_key(db: Queries, jwk: dict[str, str], now: float, overlap: float) -> None:
    """Add a key. The one before it stays published for `overlap` seconds; with 0, none does."""
    db.run("DELETE FROM token_keys WHERE published_until < ? OR ? = 0", now, int(overlap))
    db.run("UPDATE token_keys SET published_until = ? WHERE published_until IS NULL", now + overlap)
    db.run("INSERT INTO token_keys VALUES (?, ?, NULL)", jwk["kid"], json.dumps(jwk))


def signing_algorithm(db: Queries, key_id: str) -> str:
    """The algorithm of a published key."""
    [(jwk,)] = db.all("SELECT jwk FROM token_keys WHERE id = ?", key_id)
    return str(json.loads(jwk)["alg"])


def key_set(db: Queries, now: float) -> dict[str, Any]:
    """The JSON Web Key Set of the keys that are published now."""
    rows = db.all(
        "SELECT jwk FROM token_keys WHERE published_until IS NULL OR published_until > ?", now
    )
    return {"keys": [json.loads(jwk) for (jwk,) in rows]}


class PolicyVersion(msgspec.Struct, frozen=True):
    """Who set one version of the policy, and when."""

    version: int
    author: str
    created: float


def add_policy(db: Queries, version: int, text: str, author: str, now: float) -> None:
    """Put a new version in force."""
    db.run("INSERT INTO policies VALUES (?, ?, ?, ?)", version, text, author, now)
    mark_changed(db)


def latest_policy(db: Queries) -> tuple[int, str]:
    """The version in force, and its text."""
    [(version, text)] = db.all("SELECT version, content FROM policies ORDER BY 1 DESC LIMIT 1")
    return version, text


def policy_text(db: Queries, version: int) -> str:
    """The text of one version, or BadInput."""
    if row := db.one("SELECT content FROM policies WHERE version = ?", version):
        return str(row[0])
    raise BadInput(f"There is no version {version}.", "See `enclave broker policy history`.")


def policy_versions(db: Queries) -> list[PolicyVersion]:
    """All of them, oldest first."""
    rows = db.all("SELECT version, author, created FROM policies ORDER BY version")
    return [PolicyVersion(*row) for row in rows]
