"""How much faster a known platform's quotes verify, in CPU time.

A case is a folder with quote.bin, collateral.json and an expected.json that gives the time `at`.
"""

import os
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

import dcap_qvl

from attest.sgx import ANY_TCB, INTEL_ROOT, Collateral, QuoteVerifier, verify_quote
from benchmarks.harness import Bench, Figures
from sim.sgx.vendor import Vendor
from tests.attest.sgx.support import NOW, load_case, quote_of

ROUNDS, QUOTES = 15, 50


async def _compare(
    bench: Bench, name: str, quotes: list[bytes], collateral: Collateral, at: datetime, root: bytes
) -> None:
    def timed(verify: Callable[[bytes], object]) -> Figures:
        start = time.process_time()
        for quote in quotes:
            verify(quote)
        return {f"{name}, us": (time.process_time() - start) / len(quotes) * 1e6}

    theirs = dcap_qvl.QuoteCollateralV3.from_json(collateral.to_json().decode())
    seconds, verifier = int(at.timestamp()), QuoteVerifier(root)
    verifier.verify(quotes[0], collateral, at=at, accept_tcb=ANY_TCB)
    ways = {
        "further quote": lambda q: verifier.verify(q, collateral, at=at, accept_tcb=ANY_TCB),
        "first quote": lambda q: verify_quote(q, collateral, at=at, root=root, accept_tcb=ANY_TCB),
        "dcap-qvl": lambda quote: dcap_qvl.verify_with_root_ca(quote, theirs, root, seconds),
    }
    await bench.compare({way: partial(timed, verify) for way, verify in ways.items()})


async def run(bench: Bench, *cases: str) -> None:
    """Verify a simulated platform's quotes, and then each case's."""
    vendor = Vendor.create()
    platform = vendor.make_platform()
    fresh = [quote_of(platform, report_data=os.urandom(64)) for _ in range(QUOTES)]
    await _compare(bench, "simulated", fresh, vendor.collateral(at=NOW), NOW, vendor.root)
    for case in map(load_case, map(Path, cases)):
        quotes = [case.quote] * QUOTES
        await _compare(bench, case.folder.name, quotes, case.collateral, case.at, INTEL_ROOT)
