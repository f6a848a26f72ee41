"""Keeping Intel's collateral at hand: fetched, checked, stored, and never rolled back."""

from attest.collateral.cache import CollateralCache, Held, Storage, Track
from attest.collateral.service import INTEL_PCS
from attest.sgx.collateral import MAX_ARCHIVE_BYTES, read_archive

__all__ = [
    "INTEL_PCS",
    "MAX_ARCHIVE_BYTES",
    "CollateralCache",
    "Held",
    "Storage",
    "Track",
    "read_archive",
]
