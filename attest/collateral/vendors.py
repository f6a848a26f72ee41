"""Every vendor's cache as one, which is how a broker's owner sees them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from attest.collateral.archive import AnyCollateral, read_amd_archive, read_archive
from attest.collateral.cache import AnyFamily, Cache, Held
from attest.errors import BadInput
from attest.sgx import Family

Vendor = Literal["intel", "amd"]
# The TEE under whose name a broker keeps each vendor's root, source and collateral.
VENDORS: dict[Vendor, str] = {"intel": "sgx", "amd": "snp"}


class Caches:
    """The caches of the vendors for which a broker has a root."""

    def __init__(self, by_tee: Mapping[str, Any]) -> None:
        self._by_tee: Mapping[str, Cache[Any, Any]] = by_tee

    def of(self, vendor: Vendor) -> Cache[Any, Any]:
        """One vendor's cache. Raises BadInput if there is none."""
        if (cache := self._by_tee.get(VENDORS[vendor])) is None:
            raise BadInput(f"This simulated broker trusts no stand-in for {vendor.upper()}.")
        return cache

    def holding(self, family: AnyFamily) -> Cache[Any, Any]:
        """The cache to which a family belongs."""
        return self.of("intel" if isinstance(family, Family) else "amd")

    def sort(self, archive: bytes) -> list[tuple[Cache[Any, Any], AnyCollateral]]:
        """Each entry of an archive, with the cache to which it belongs."""
        return [
            *((self.of("intel"), each) for each in read_archive(archive)),
            *((self.of("amd"), each) for each in read_amd_archive(archive)),
        ]

    async def held(self) -> list[Held]:
        """What is in storage, expired or not."""
        return [held for cache in self._by_tee.values() for held in await cache.held()]

    async def current(self, at: datetime) -> list[AnyCollateral]:
        """All that is in date, in the order in which to import it."""
        return [each for cache in self._by_tee.values() for each in await cache.current(at)]
