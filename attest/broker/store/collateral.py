"""The collateral cache, kept in the broker's store."""

from collections.abc import Mapping

import msgspec

from attest.base.net.proxy import Proxy
from attest.broker.store.schema import Queries, Store, mark_changed
from attest.collateral import CollateralCache, Track

SOURCE_LABEL = "collateral-source"


class CollateralTable:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, key: str) -> bytes | None:
        row = await self._store.read(
            lambda db: db.one("SELECT value FROM collateral WHERE name = ?", key)
        )
        return bytes(row[0]) if row else None

    async def put(self, key: str, value: bytes, seen: Mapping[str, bytes]) -> bool:
        def swap(db: Queries) -> bool:
            if dict(db.all("SELECT name, value FROM collateral")) != seen:
                return False
            if seen.get(key) != value:
                db.run(
                    "INSERT INTO collateral VALUES (?, ?) "
                    "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                    key,
                    value,
                )
                mark_changed(db, "collateral-revision")  # it may revoke a platform
            return True

        return await self._store.write(swap)

    async def list(self) -> list[str]:
        rows = await self._store.read(lambda db: db.all("SELECT name FROM collateral"))
        return [name for (name,) in rows]


class Source(msgspec.Struct, frozen=True):
    """Intel's PCS or a PCCS. With no URL, the broker has only the collateral that is imported."""

    url: str | None = None
    api_key: str | None = None
    ca: str | None = None  # PEM
    track: Track = "early"


def open_cache(
    store: Store, root: bytes, source: Source, proxy: Proxy | None = None
) -> CollateralCache:
    return CollateralCache(
        CollateralTable(store),
        root=root,
        service_url=source.url,
        api_key=source.api_key,
        service_ca=source.ca,
        proxy=proxy,
        track=source.track,
    )
