"""The store on PostgreSQL, which replicas share. docs/reference/storage.md describes it."""

from attest.broker.store.postgres.database import Database
from attest.broker.store.postgres.store import CommitInDoubt, PostgresStore

__all__ = ["CommitInDoubt", "Database", "PostgresStore"]
