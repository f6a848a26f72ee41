"""AMD's collateral: a chain and a CRL for each product and kind of key."""

from datetime import datetime

from attest.base.net.proxy import Proxy
from attest.collateral.archive import read_amd_archive
from attest.collateral.cache import Cache, Held, Source, Storage, storage_key
from attest.collateral.service import KeyService
from attest.errors import BadInput, Refused
from attest.snp import AmdCollateral, AmdFamily
from attest.snp.collateral import AmdEndorsements, authenticate


class AmdCache(Cache[AmdCollateral, AmdEndorsements]):
    """With no URL in its source it uses no network, and has only what `add` gave it."""

    _naming_a_service = "Run `enclave broker collateral source amd`."

    def __init__(self, storage: Storage, root: bytes, source: Source, proxy: Proxy | None) -> None:
        if source.api_key:
            raise BadInput("AMD's key service takes no API key.", "Leave it out.")
        service = KeyService(source.url, ca=source.ca, proxy=proxy) if source.url else None
        super().__init__(storage, root, service)

    def former(self, quote: object) -> list[tuple[datetime, AmdCollateral]]:
        """None, since AMD rates no platform, and a revocation has no grace."""
        return []

    def _authenticate(self, collateral: AmdCollateral) -> AmdEndorsements:
        return authenticate(collateral, self._root)

    def _read(self, archive: bytes) -> list[AmdCollateral]:
        return read_amd_archive(archive)

    def _require_worth_fetching(self, quote: object) -> None:
        """Any is: there are two families for each product, and each has its own pace."""

    async def _fetch_from(self, service: KeyService, family: AmdFamily, at: datetime) -> Held:
        return await self._add_as(family, await service.fetch(family), at)

    def _changes(
        self, offered: AmdEndorsements, stored: dict[str, AmdEndorsements], at: datetime
    ) -> dict[str, AmdEndorsements]:
        key = storage_key(offered.family)
        if key in stored and offered.edition < stored[key].edition:
            raise Refused(
                "collateral-rollback",
                f"For {offered.family}, a later CRL or chain is already known: this CRL is number "
                f"{offered.evaluation}, and the one that is held is {stored[key].evaluation}.",
                "Older collateral may hide a revocation. Get the current edition.",
            )
        return {key: offered}
