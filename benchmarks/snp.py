"""What a report from a known SEV-SNP chip costs to verify, against one bare P-384 verification.

A case is a folder with report.bin, vek.der, chain.pem, crl.der, and an expected.json that gives
the time `at`.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from attest.snp import verify_report
from attest.snp.report import SIGNED_BYTES
from attest.tees import TEES
from benchmarks.harness import Bench, Figures
from enclave.bench.results import Target
from tests.attest.sgx.support import NOW
from tests.attest.snp.support import Case
from tests.vms import KINDS, amd

ROUNDS, REPORTS = 15, 50
TARGET = Target("A report from a known chip", "at most", 2)


async def _compare(bench: Bench, name: str, calls: Sequence[Callable[[], object]]) -> None:
    def timed(work: Sequence[Callable[[], object]]) -> Figures:
        start = time.process_time()
        for call in work:
            call()
        return {f"{name}, us": (time.process_time() - start) / len(work) * 1e6}

    key, ecdsa = ec.generate_private_key(ec.SECP384R1()), ec.ECDSA(hashes.SHA384())
    public, messages = key.public_key(), [os.urandom(SIGNED_BYTES) for _ in calls]
    bare = [partial(public.verify, key.sign(each, ecdsa), each, ecdsa) for each in messages]
    calls[0]()  # after which the chip is known
    trials = {"one P-384 check": partial(timed, bare), "known chip": partial(timed, calls)}
    for measure, samples in (await bench.take(trials)).items():
        bench.report(measure, samples, TARGET)


async def run(bench: Bench, *cases: str) -> None:
    """Verify a simulated chip's evidence as a broker does, and then each case's report."""
    chip, collateral = amd().make_chip(), amd().collateral(at=NOW)
    for tee in ("snp", "azure-snp"):
        verifier, vm = TEES[tee].verifier(amd().root), KINDS[tee](chip)

        def appraise(evidence: bytes, bound: bytes, verifier=verifier) -> None:
            verifier.parse(evidence)
            verifier.verify(evidence, bound, collateral, NOW)

        fresh = [os.urandom(48) + bytes(16) for _ in range(REPORTS)]
        calls = [partial(appraise, vm.evidence(bound), bound) for bound in fresh]
        await _compare(bench, f"simulated {tee}", calls)
    for case in map(Case, map(Path, cases)):
        files = case.read("report.bin"), case.read("vek.der"), case.amd
        await _compare(bench, case.name, [partial(verify_report, *files, at=case.at)] * REPORTS)
