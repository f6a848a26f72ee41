"""The table of the kinds of TEE. Nothing else in a broker or an auditor lists them."""

from collections.abc import Callable
from typing import NamedTuple

from attest.azure.tee import AzureSnpVerifier, AzureTdxVerifier
from attest.base.net.proxy import Proxy
from attest.collateral import CollateralCache
from attest.collateral.amd import AmdCache
from attest.collateral.cache import Source, Storage
from attest.errors import Refused
from attest.evidence.verifier import CollateralSource, Verifier
from attest.sgx.tee import SgxVerifier
from attest.snp.tee import SnpVerifier
from attest.tdx.tee import TdxVerifier


class Tee(NamedTuple):
    """How one kind's evidence is judged, and where its collateral comes from."""

    verifier: type[Verifier]
    # Takes storage of its own, the trusted root, the owner's choice of service, and the proxy.
    open_collateral: Callable[[Storage, bytes, Source, Proxy | None], CollateralSource]
    shares: str | None = None  # another TEE, whose root, source and stored collateral it uses


# By the name that KBS's first request and a grant's `tee` give them.
TEES = {
    "sgx": Tee(SgxVerifier, CollateralCache.for_source),
    "snp": Tee(SnpVerifier, AmdCache),
    "tdx": Tee(TdxVerifier, CollateralCache.for_source, shares="sgx"),
    "azure-snp": Tee(AzureSnpVerifier, AmdCache, shares="snp"),
    "azure-tdx": Tee(AzureTdxVerifier, CollateralCache.for_source, shares="sgx"),
}


def tee_named(name: str) -> Tee:
    """A row of the table, or else a refusal."""
    if name not in TEES:
        raise Refused("unsupported-tee", f"The only kinds of TEE are: {', '.join(TEES)}.")
    return TEES[name]
