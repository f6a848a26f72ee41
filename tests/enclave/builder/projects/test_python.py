"""Which Python goes into a bundle."""

import platform
import sys

import pytest

from attest.errors import BadInput
from enclave.builder.packages.lock import read_lock
from enclave.builder.python_choice import choose_python
from tests.enclave.builder.projects.support import manifest, package, uv_lock
from tests.enclave.builder.support import write_files
from tests.support import REPOSITORY, enclave

OWN = f"3.{sys.version_info.minor}"
OTHERS = [each for each in ("3.11", "3.12", "3.13", "3.14") if each != OWN]


def chosen(folder, files, named=None):
    return choose_python(write_files(folder, files), None, named).version


def asking(text):
    return {"pyproject.toml": f'[project]\nname = "a"\nrequires-python = "{text}"\n'}


@pytest.mark.parametrize(
    "text",
    [
        *(
            OWN,
            f"\ufeff# pinned\r\n{OWN} \r\n3.9\r\n",
            f"cpython@{OWN}",
            "3",
            ">=3.11",
            "system",
            "",
        ),
        *(f"cpython-{platform.python_version()}-linux-x86_64-gnu", f"{OWN}/envs/mine"),
    ],
)
def test_the_runners_own_is_taken_where_it_fits(tmp_path, text):
    assert chosen(tmp_path, {".python-version": text}) == platform.python_version()


def test_the_manifest_replaces_the_version_file_but_not_the_range(tmp_path):
    assert chosen(tmp_path, {".python-version": "3.9"}, OWN) == platform.python_version()
    with pytest.raises(BadInput, match=rf"manifest requires Python {OWN} and .*!={OWN}.*No Python"):
        chosen(tmp_path, asking(f"!={OWN}.*"), OWN)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {".python-version": "3.99"},
            r"python-version requires.*none that.*uv python install '3\.99'",
        ),
        ({".python-version": "3.10"}, r"needs 3\.11 or later.*python = "),
        ({".python-version": "pypy3.11"}, "no version of CPython"),
        (asking(">=3.99"), r"pyproject\.toml requires Python >=3\.99, and this machine has none"),
        (asking("^3.11"), "not a range of versions"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "~2.7 || ^3.99"'}, "has none"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "~3.9"'}, "No Python fits"),
    ],
)
def test_a_python_that_cannot_be_had_gets_its_remedy(tmp_path, files, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}"):
        chosen(tmp_path, files)


def on_path(monkeypatch, *versions):
    for version in versions:
        programs = REPOSITORY / ".cache/pythons" / version / "bin"
        if not programs.exists():
            pytest.skip(f"Python {version} is not installed; scripts/test-pythons.sh installs it")
        monkeypatch.setenv("PATH", str(programs), prepend=":")


@pytest.mark.slow
def test_another_python_is_found_and_the_locked_one_is_kept(tmp_path, monkeypatch):
    on_path(monkeypatch, *OTHERS)
    first, second = (chosen(tmp_path, {}, each) for each in OTHERS[:2])
    assert [first.rpartition(".")[0], second.rpartition(".")[0]] == OTHERS[:2]
    assert choose_python(tmp_path, None, None, first).version == platform.python_version()
    assert choose_python(tmp_path, None, None, first, locked=True).version == first
    assert chosen(tmp_path, asking(f"=={OTHERS[0]}.*")) == first
    write_files(tmp_path, asking(f"!={OWN}.*"))
    assert [choose_python(tmp_path, None, None, v).version for v in (first, second)] == [
        first,
        second,
    ]


@pytest.mark.slow
def test_another_python_runs_the_agent(indexes, tmp_path, monkeypatch):
    on_path(monkeypatch, version := OTHERS[-1])
    indexes.add("public", "small", "1.0")
    indexes.add("public", "inner", "1.0")
    code = """
        import importlib.metadata, ssl, subprocess, sys

        def main():
            print("%d.%d" % sys.version_info[:2], type(ssl.__loader__).__name__, flush=True)
            print(*{"small", "inner"} & {each.name for each in importlib.metadata.distributions()})
            sys.stdout.flush()
            subprocess.run(["python", "-c", "import triage, cryptography.x509; print('child')"])
    """
    markers = [f"small; python_version == '{version}'", f"inner; python_version != '{version}'"]
    folder = package(tmp_path / "triage", markers, files={"src/triage/__init__.py": code})
    uv_lock(folder)
    write_files(manifest(folder), {".python-version": f"{version}\n"})
    done = enclave("run", folder, "--dev")
    assert done.stdout == f"{version} PackLoader\nsmall\nchild\n", done.stderr
    assert read_lock(folder / "enclave.lock").python.version.startswith(f"{version}.")
