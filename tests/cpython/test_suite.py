"""How much of what passes natively passes inside. `make test-cpython` runs this."""

import re
from collections import Counter

import pytest

from tests.cpython.harness import compare, has_suite, last_line
from tests.cpython.modules import MODULES
from tests.enclave.backends.gramine.support import needs_gramine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(4 * 3600)]

LEAST_NATIVELY = 6000  # so that a broken native run cannot make the share look good

# Why a test may fail or be skipped on `sim`, as docs/reference/machine/system.md lists it.
CAUSES = {
    "it needs a program": """tarfile_vs_tar unzip_zipfile zipfile_vs_zip getgroups execute_zip
        POSIXProcessTestCase.test_restore_signals specific_shell run_with_pathlike_path
        run_with_shell_timeout_and_capture_output""",
    "the filter refuses the call": """scheduler set_get_priority splice fcntl_64_bit
        clock_settime""",
    "no set-id bits or extended attributes": """ExtendedAttributeTests s_isgid_directory
        TestExtractionFilters.test_modes""",
    "no files for compiling extensions": "get_makefile_filename get_config_h_filename test_srcdir",
    "UTF-8 mode": "test_default_encoding",
}


def cause_of(test):
    known = (cause for cause, names in CAUSES.items() if any(n in test for n in names.split()))
    return next(known, None)


async def outcomes(backend, modules, folder, only=""):
    folder.mkdir()
    every = [results async for _, results in compare(backend, modules, folder, only=only)]
    return {test: outcome for results in every for test, outcome in results.items()}


@pytest.mark.parametrize(
    ("backend", "least"), [("sim", 0.99), pytest.param("gramine-direct", 0.93, marks=needs_gramine)]
)
async def test_cpythons_own_tests_pass_inside(backend, least, tmp_path, capsys):
    assert has_suite(), "This Python lacks its tests. `make test-cpython` installs Debian's."
    results = await outcomes(backend, MODULES, tmp_path / "all")
    rest = {test: detail for test, (state, detail) in results.items() if state != "passed"}
    share = 1 - len(rest) / len(results)
    with capsys.disabled():
        print(f"\n{backend}: {len(results) - len(rest):,} of {len(results):,}, or {share:.2%}")
        if backend == "sim":
            print(*(f"{n:5} {why}" for why, n in Counter(map(cause_of, rest)).items()), sep="\n")
    assert len(results) >= LEAST_NATIVELY
    assert share >= least, {test: last_line(detail) for test, detail in rest.items()}

    if backend == "sim" and (unexplained := [test for test in rest if not cause_of(test)]):
        # Some of these tests are timed, and fail now and then on a busy machine.
        only = "|".join(f"^{re.escape(test)}$" for test in unexplained)
        again = await outcomes(backend, MODULES, tmp_path / "again", only)
        assert {test: end for test, end in again.items() if end[0] != "passed"} == {}
