"""Reading the audit log."""

from attest.broker.admin.base import AdminBase, reads
from attest.broker.audit.log import Entry
from attest.broker.store.schema import Queries, setting

PAGE_RECORDS = 1000


class AuditAdmin(AdminBase):
    @reads
    async def audit_head(self) -> tuple[str, int]:
        """The signed head, and the number of the last record at the same instant."""

        def read(db: Queries) -> tuple[str, int]:
            [(last,)] = db.all("SELECT MAX(number) FROM audit")
            return setting(db, "audit-head"), last or 0

        return await self.core.store.read(read)

    @reads
    async def audit_page(self, after: int = 0) -> list[Entry]:
        """The next records, unverified. attest.broker.admin.auditor checks them."""
        rows = await self.core.store.read(
            lambda db: db.all(
                "SELECT number, record, hash FROM audit WHERE number > ? ORDER BY number LIMIT ?",
                max(-1, min(after, 2**62)),
                PAGE_RECORDS,
            )
        )
        return [Entry(*row) for row in rows]
