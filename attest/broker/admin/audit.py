"""Reading the audit log."""

from attest.broker.admin.base import AdminBase, reads_store
from attest.broker.store.audit import Entry, count_entries, entries_after
from attest.broker.store.schema import Queries, setting

PAGE_RECORDS = 1000


class AuditAdmin(AdminBase):
    """The audit log, unverified. attest.broker.admin.auditor checks it."""

    @reads_store
    def audit_head(self, db: Queries) -> tuple[str, int]:
        """The signed head, and the number of the last record at the same instant."""
        return setting(db, "audit-head"), count_entries(db)

    @reads_store
    def audit_page(self, db: Queries, after: int = 0) -> list[Entry]:
        """The next records after the one with this number."""
        return entries_after(db, max(-1, min(after, 2**62)), PAGE_RECORDS)
