"""The store on PostgreSQL, which replicas share. docs/replicas.md describes it."""

from attest.broker.postgres.database import Database
from attest.broker.postgres.store import CommitInDoubt, PostgresStore

__all__ = ["CommitInDoubt", "Database", "PostgresStore"]
