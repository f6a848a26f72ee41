"""The rules of the layout that import-linter cannot state."""

import graphlib
import sys

import grimp
import pytest

from tests.support import REPOSITORY

PACKAGES = ("attest", "enclave", "sim")
INSIDE = ("attest.wire", "enclave.contract", "enclave.guest")


@pytest.fixture(scope="module")
def imports():
    """What each module imports, in functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)
    return {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}


def test_no_module_is_in_an_import_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_guest_imports_nothing_that_a_bundle_lacks(imports):
    used = set().union(*(imports[name] for name in imports if name.startswith(INSIDE)))
    outside = {name for name in used if not name.startswith(INSIDE)} - sys.stdlib_module_names
    assert outside == {"cryptography", "pyrage"}


def test_no_folder_is_crowded():
    tops = [REPOSITORY / name for name in (*PACKAGES, "benchmarks", "docs", "tests")]
    folders = {path.parent for top in tops for path in top.rglob("*") if path.suffix != ".pyc"}
    files = {folder: sum(path.is_file() for path in folder.iterdir()) for folder in folders}
    assert {folder: count for folder, count in files.items() if count > 25} == {}
    assert files[REPOSITORY / "enclave"] <= 8
