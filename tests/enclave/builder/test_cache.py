"""A cached layer is used only while its inputs, and the code that made it, are the same."""

import os
import shutil

import grimp
import pytest

from enclave.builder import cache
from tests.support import REPOSITORY

# The modules that `LayerCache.get` is asked to fill layers with.
FILLERS = ["python", "interpreter", "packages.layer", "packages.installer", "packages.resolver"]


def test_the_key_covers_every_module_that_a_layers_code_imports():
    graph = grimp.build_graph("attest", "enclave", "sim", cache_dir=None)
    used = {m for name in FILLERS for m in graph.find_upstream_modules(f"enclave.builder.{name}")}
    covered = tuple(f"{path.replace('/', '.')}." for path in cache.LAYER_CODE)
    assert "enclave.bundle.layers" in used
    # That package's __init__ is imported for its importer alone, and holds no code.
    assert {module for module in used if not f"{module}.".startswith(covered)} <= {"enclave.guest"}


@pytest.mark.parametrize(
    "changed",
    [
        "enclave/builder/packages/layer.py",
        "enclave/bundle/layers.py",
        "enclave/contract/layout.py",
        "enclave/export/installed.py",
        "enclave/guest/importer.py",
    ],
)
def test_a_change_to_that_code_makes_the_layer_again(tmp_path, monkeypatch, changed):
    for package in ("attest", "enclave"):
        shutil.copytree(
            REPOSITORY / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc")
        )
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(cache, "_builder_digest", cache._builder_digest.__wrapped__)
    made = []
    with cache.LayerCache() as layers:
        layers.get("test", "a", made.append)
        layers.get("test", "a", made.append)
        assert len(made) == 1
        with open(tmp_path / changed, "a") as file:
            file.write("# changed\n")
        layers.get("test", "a", made.append)
        assert len(made) == 2


def test_the_cache_notices_changed_origins_and_damage_and_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25_000)
    origin, made = tmp_path / "library", []

    def get(inputs):
        def fill(layer):
            made.append(inputs)
            layer.depend_on(origin)
            layer.add("/file", bytes(10_000))

        with cache.LayerCache() as layers:
            layers.get("test", inputs, fill)

    get("a"), get("a")
    origin.write_text("upgraded")
    get("a"), get("a")
    os.truncate(next(tmp_path.glob("layers/*.layer")), 5000)
    get("a")
    assert made == ["a"] * 3
    get("b"), get("c"), get("d")
    assert len(list(tmp_path.glob("layers/*.layer"))) == 2
