"""Keeping vendors' collateral at hand: fetched, checked, stored, and never rolled back."""

from attest.collateral.archive import MAX_ARCHIVE_BYTES, read_archive
from attest.collateral.cache import Held, Storage, Track
from attest.collateral.intel import CollateralCache
from attest.collateral.service import AMD_KDS, INTEL_PCS

__all__ = [
    "AMD_KDS",
    "INTEL_PCS",
    "MAX_ARCHIVE_BYTES",
    "CollateralCache",
    "Held",
    "Storage",
    "Track",
    "read_archive",
]
