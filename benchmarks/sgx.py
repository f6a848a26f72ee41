"""How much faster a known platform's quotes verify: `python -m benchmarks.sgx [CASE...]`.

A CASE is a folder with quote.bin, collateral.json and an expected.json that gives the time `at`.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import dcap_qvl

from attest.sgx import ANY_TCB, INTEL_ROOT, QuoteVerifier, verify_quote
from sim.sgx.vendor import Vendor
from tests.attest.sgx.support import NOW, load_case, quote_of

ROUNDS, QUOTES = 15, 50


def microseconds(verify, quotes):
    start = time.process_time()
    for quote in quotes:
        verify(quote)
    return (time.process_time() - start) / len(quotes) * 1e6


def compare(name, quotes, collateral, at, root):
    theirs = dcap_qvl.QuoteCollateralV3.from_json(collateral.to_json().decode())
    seconds, verifier = int(at.timestamp()), QuoteVerifier(root)
    verifier.verify(quotes[0], collateral, at=at, accept_tcb=ANY_TCB)
    paths = [
        lambda quote: dcap_qvl.verify_with_root_ca(quote, theirs, root, seconds),
        lambda quote: verify_quote(quote, collateral, at=at, root=root, accept_tcb=ANY_TCB),
        lambda quote: verifier.verify(quote, collateral, at=at, accept_tcb=ANY_TCB),
    ]
    # Taking turns, so that a noisy neighbour slows every path alike.
    rounds = [[microseconds(path, quotes) for path in paths] for _ in range(ROUNDS)]
    bare, first, further = map(statistics.median, zip(*rounds, strict=True))
    low, ratio, high = statistics.quantiles([row[0] / row[2] for row in rounds])
    print(
        f"{name}: dcap-qvl {bare:.0f} us, first quote {first:.0f} us, further {further:.0f} us: "
        f"{ratio:.1f}x (quartiles {low:.1f} to {high:.1f})"
    )


if __name__ == "__main__":
    vendor = Vendor.create()
    platform = vendor.make_platform()
    fresh = [quote_of(platform, report_data=os.urandom(64)) for _ in range(QUOTES)]
    compare("simulated", fresh, vendor.collateral(at=NOW), NOW, vendor.root)
    for case in map(load_case, map(Path, sys.argv[1:])):
        compare(case.folder.name, [case.quote] * QUOTES, case.collateral, case.at, INTEL_ROOT)
