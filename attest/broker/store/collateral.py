"""The collateral cache, kept in the broker's store."""

from collections.abc import Iterable, Mapping

from attest.broker.store.schema import Queries, Row, Store, mark_changed
from attest.evidence.verifier import tee_suffix

SOURCE_LABEL = "collateral-source"


class CollateralTable:
    """One TEE's rows, as the `Storage` of its collateral."""

    def __init__(self, store: Store, tee: str) -> None:
        self._store, self._suffix = store, tee_suffix(tee)

    async def get(self, key: str) -> bytes | None:
        sql = "SELECT value FROM collateral WHERE name = ?"
        row = await self._store.read(lambda db: db.one(sql, key + self._suffix))
        return bytes(row[0]) if row else None

    async def put(self, key: str, value: bytes, seen: Mapping[str, bytes]) -> bool:
        def swap(db: Queries) -> bool:
            if self._own(db.all("SELECT name, value FROM collateral")) != seen:
                return False
            if seen.get(key) != value:
                db.run(
                    "INSERT INTO collateral VALUES (?, ?) "
                    "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                    *(key + self._suffix, value),
                )
                mark_changed(db, "collateral-revision")  # it may revoke a platform
            return True

        return await self._store.write(swap)

    async def list(self) -> Iterable[str]:
        rows = await self._store.read(lambda db: db.all("SELECT name, NULL FROM collateral"))
        return self._own(rows).keys()

    def _own(self, rows: Iterable[Row]) -> dict[str, bytes]:
        return {
            name.removesuffix(self._suffix): value
            for name, value in rows
            if (name.endswith(self._suffix) if self._suffix else "@" not in name)
        }
