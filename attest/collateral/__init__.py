"""Keeping Intel's collateral at hand: fetched, checked, stored, and never rolled back."""

from attest.collateral.archive import MAX_ARCHIVE_BYTES, read_archive, write_archive
from attest.collateral.cache import CollateralCache, Held, Storage, Track
from attest.collateral.service import INTEL_PCS

__all__ = [
    "INTEL_PCS",
    "MAX_ARCHIVE_BYTES",
    "CollateralCache",
    "Held",
    "Storage",
    "Track",
    "read_archive",
    "write_archive",
]
