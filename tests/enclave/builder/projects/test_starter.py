"""The manifest that `enclave init` writes for an existing project."""

import sys
import tomllib

import pytest

from enclave.builder.starter import starting_manifest
from enclave.manifest import load_manifest
from tests.enclave.builder.support import write_files

PROJECT = '[project]\nname = "My_Crew"\nversion = "1"\n'
SYSTEM = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
SCRIPTS = '[project.scripts]\ntrain = "crew.main:train"\nmy_crew = "crew.main:run"\n'
GUARD = 'if __name__ == "__main__":\n    pass\n'
IN_SRC = {"pyproject.toml": PROJECT + SYSTEM, "src/crew/__init__.py": ""}


@pytest.mark.parametrize(
    ("files", "entry", "requirements"),
    [
        ({"agent.py": "", "main.py": "", "requirements.txt": ""}, "agent.py", "requirements.txt"),
        ({"pyproject.toml": PROJECT + SCRIPTS + SYSTEM}, "my_crew", "pyproject.toml"),
        ({"pyproject.toml": PROJECT + SCRIPTS}, "crew.main:run", "pyproject.toml"),
        (
            {"pyproject.toml": PROJECT + SCRIPTS + SYSTEM, "my_crew.py": ""},
            "crew.main:run",
            "pyproject.toml",
        ),
        (IN_SRC | {"src/crew/__main__.py": ""}, "crew", "pyproject.toml"),
        (
            IN_SRC | {"src/crew/main.py": GUARD, "requirements.txt": ""},
            "crew.main",
            "requirements.txt",
        ),
        (
            {"pyproject.toml": PROJECT, "main.py": "", "requirements.txt": "", "uv.lock": ""},
            "main.py",
            "pyproject.toml",
        ),
        (
            {"pyproject.toml": '[tool.poetry]\nname = "a"\nscripts = {go = "a:b"}'},
            "go",
            "pyproject.toml",
        ),
        ({"pyproject.toml": "[tool.ruff]", "bot.py": GUARD, "a.py": ""}, "bot.py", None),
        ({"pylock.toml": "", "app.py": ""}, "app.py", "pylock.toml"),
        (
            {
                "pyproject.toml": '[tool.uv.workspace]\nmembers = ["apps/*"]',
                "apps/a/pyproject.toml": PROJECT + SCRIPTS + SYSTEM,
            },
            "my_crew",
            "pyproject.toml",
        ),
    ],
)
def test_it_finds_the_entry_and_the_requirements(tmp_path, files, entry, requirements):
    starter = starting_manifest(write_files(tmp_path, files))
    agent = tomllib.loads(starter.text)["agent"]
    assert (starter.has_entry, agent["entry"], agent.get("requirements")) == (
        True,
        entry,
        requirements,
    )
    assert load_manifest(write_files(tmp_path, {"enclave.toml": starter.text})).agent.entry == entry


def test_a_pinned_python_that_cannot_be_had_is_replaced_aloud(tmp_path):
    starter = starting_manifest(write_files(tmp_path, {".python-version": "3.9"}))
    assert tomllib.loads(starter.text)["agent"]["python"] == f"3.{sys.version_info.minor}"
    assert "requires Python 3.9" in starter.notes[0]
    assert not starter.has_entry
