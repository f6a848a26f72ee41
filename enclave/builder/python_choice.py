"""Chooses the Python for a bundle, from those on this machine."""

import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from attest.base.documents import shown
from attest.base.files import read_text
from attest.errors import BadInput
from enclave.builder.packages.pylock import is_pylock, pylock_python
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.ranges import poetry_ranges
from enclave.builder.packages.uv import Uv
from enclave.builder.python import Interpreter, probe

VERSION_FILE = ".python-version"
MAX_VERSION_FILE_BYTES = 4096
OLDEST = "3.11"

# As uv and pyenv write it: 3.12, 3.12.1, cpython@3.12, cpython-3.12.1-linux-x86_64-gnu.
_VERSION = re.compile(r"(?:c?python[-@]?)?([23](?:\.\d+){0,2})(?:-\w+-\w+-\w+|/envs/.+)?")
_SET_IT = 'Name the version in the manifest, like python = "3.13" under [agent].'


class _Request(NamedTuple):
    origin: object
    text: str
    ranges: list[SpecifierSet]  # any one will do

    def __str__(self) -> str:
        return f"{self.origin} requires Python {self.text}"

    def allows(self, version: str) -> bool:
        return any(each.contains(version.rstrip("+"), prereleases=True) for each in self.ranges)


def choose_python(
    folder: Path,
    requirements: Path | None,
    named: str | None,
    last: str | None = None,
    *,
    locked: bool = False,
) -> Interpreter:
    """Return the runner's own Python if it fits, and otherwise the first that uv finds.

    `named` is the manifest's `python`, which replaces `.python-version`. `last` is the version in
    enclave.lock. It comes before uv's choice and, with `locked`, before the runner's own.
    """
    pyproject = Pyproject((requirements.parent if requirements else folder) / PYPROJECT)
    root = pyproject.workspace_root()
    folders = dict.fromkeys([folder, pyproject.folder, root.folder])
    first = _exactly("The manifest", named) if named else _version_file(list(folders))
    requests = [*filter(None, [first]), *_ranges(pyproject, root, requirements)]
    own = probe()
    fitting = [v for v in (own.version, last) if v and all(each.allows(v) for each in requests)]
    if own.version in fitting and (own.version == last or not locked):
        return own
    if last in fitting and (found := _find(f"=={last}", folder)):
        return found
    if own.version in fitting:
        return own

    asked = " and ".join(map(str, requests))
    alternatives = [
        SpecifierSet(",".join([f">={OLDEST}", *map(str, ranges)]))
        for ranges in product(*(request.ranges for request in requests))
    ]
    if not (possible := [each for each in alternatives if not each.is_unsatisfiable()]):
        raise BadInput(
            f"{asked}. No Python fits that and a bundle, which needs {OLDEST} or later.",
            f"{_SET_IT} It must be within the project's requires-python.",
        )
    for each in possible:
        if found := _find(str(each), folder):
            return found
    raise BadInput(
        f"{asked}, and this machine has none that fits. The runner's own is {own.version}.",
        f"Install one with `uv python install '{first.text if first else possible[0]}'` or pyenv, "
        "or put one on PATH. Or name another version as `python` under [agent].",
    )


def _find(versions: str, folder: Path) -> Interpreter | None:
    uv = Uv(None, folder, {**os.environ, "PATH": os.pathsep.join(_search_path())}, lambda _: None)
    words = ["python", "find", "--system", "--no-project", "--no-config", f"cpython{versions}"]
    try:
        executable = uv.run(words, (), "", "").removesuffix("\n")
    except BadInput:
        return None
    return probe(executable)


def _exactly(origin: object, version: str) -> _Request:
    return _Request(origin, version, [SpecifierSet(f"=={version}.*")])


def _version_file(folders: list[Path]) -> _Request | None:
    """The first line of the nearest one. Those above the project are not in its clones."""
    for path in filter(os.path.isfile, (folder / VERSION_FILE for folder in folders)):
        text = read_text(path, MAX_VERSION_FILE_BYTES, "the version of Python")
        words = re.sub(r"#.*", "", text).split()
        if not words or words[0] == "system":
            return None
        if re.match("[<>=~!]", words[0]):
            return _within(path, words[0])
        if found := _VERSION.fullmatch(words[0]):
            return _exactly(path, found[1])
        raise BadInput(f"{path} names {shown(words[0])}, which is no version of CPython.", _SET_IT)
    return None


def _ranges(pyproject: Pyproject, root: Pyproject, requirements: Path | None) -> Iterator[_Request]:
    for each in {each.path: each for each in (pyproject, root)}.values():
        older = each.poetry.get("dependencies")
        if each.metadata.requires_python:
            yield _within(each.path, each.metadata.requires_python)
        elif isinstance(older, dict) and (text := str(older.get("python", ""))):
            yield _Request(each.path, text, poetry_ranges(text, each.path))
    if requirements and is_pylock(requirements) and (text := pylock_python(requirements)):
        yield _within(requirements, text)


def _within(path: Path, text: str) -> _Request:
    try:
        return _Request(path, text, [SpecifierSet(text)])
    except InvalidSpecifier:
        raise BadInput(
            f"The Python that {path} asks for is not a range of versions.",
            'Write it like requires-python = ">=3.11".',
        ) from None


def _search_path() -> list[str]:
    """PATH, and pyenv's versions in place of its shims, which start only the selected one."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    versions = sorted(
        pyenv.glob("versions/3.*/bin"),
        key=lambda folder: [-int(number) for number in re.findall(r"\d+", folder.parent.name)],
    )
    return [
        *(each for each in os.get_exec_path() if Path(each) != pyenv / "shims"),
        *map(str, versions),
    ]
