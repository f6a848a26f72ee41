"""Every version of the policy."""

import msgspec

from attest.broker.store.schema import Queries, mark_changed
from attest.errors import BadInput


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
