"""The table of the kinds of TEE. Nothing else in a broker or an auditor lists them."""

from collections.abc import Callable
from typing import NamedTuple

from attest.base.net.proxy import Proxy
from attest.collateral.cache import CollateralCache, Source, Storage
from attest.errors import Refused
from attest.evidence.verifier import CollateralSource, Verifier
from attest.sgx.tee import SgxVerifier


class Tee(NamedTuple):
    """How one kind's evidence is judged, and where its collateral comes from."""

    verifier: type[Verifier]
    # Takes storage of its own, the trusted root, the owner's choice of service, and the proxy.
    open_collateral: Callable[[Storage, bytes, Source, Proxy | None], CollateralSource]


# By the name that KBS's first request and a grant's `tee` give them.
TEES = {"sgx": Tee(SgxVerifier, CollateralCache.for_source)}


def tee_named(name: str) -> Tee:
    """A row of the table, or else a refusal."""
    if name not in TEES:
        raise Refused("unsupported-tee", f"The only kinds of TEE are: {', '.join(TEES)}.")
    return TEES[name]
