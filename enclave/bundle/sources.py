"""Chooses which of the owner's files enter a bundle. The host can read all that does."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from attest.errors import BadInput
from enclave.bundle.archive import is_bundle
from enclave.bundle.ignore import IGNORE_NAME, IgnoreRules
from enclave.bundle.index import MAX_DEPTH, MAX_ENTRIES
from enclave.bundle.lock import LOCK_NAME

SNIFFED_BYTES = 2**20


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())), re.IGNORECASE)


_CLUTTER = _any_of(
    f"{IGNORE_NAME} {LOCK_NAME} *.bundle .*.partial .git .hg .svn .bzr .jj __pycache__ .DS_Store"
    " .mypy_cache .pytest_cache .ruff_cache .tox .nox"
)
_CREDENTIAL_NAMES = _any_of(
    ".env* *.env .netrc .pypirc .npmrc .pgpass .git-credentials .ssh .aws .gnupg"
    " pip.conf pip.ini uv.toml *.p12 *.pfx *.jks"
)
_PACKAGE_LISTS = _any_of(
    "*requirements*.txt *requirements*.in *constraints*.txt pyproject.toml pylock*.toml"
    " setup.cfg Pipfile *.lock"
)
_URL_WITH_CREDENTIALS = re.compile(rb"https?://[^/\s]+@")
# A header alone is no key: code that parses keys has one too. `\n` may be spelt out, as in JSON.
_PRIVATE_KEYS = [
    re.compile(pattern)
    for pattern in (
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]|[\"'+,]|b[\"']){0,80}"
        rb"(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)",
        rb"AGE-SECRET-KEY-1[0-9A-Z]{58}",
        rb"\APuTTY-User-Key-File-",
        # DER: a sequence, a version of 0 or 1, and then as in PKCS#8, PKCS#1 or SEC 1.
        rb"(?s)\A\x30(?:[\x20-\x7f]|\x81.|\x82..)\x02\x01(?:\x00[\x30\x02]|\x01\x04)",
    )
]
_PRIVATE_JWK = (re.compile(rb'"kty\\?"\s*:'), re.compile(rb'"d\\?"\s*:\s*\\?"[\w-]{40}'))
# What gives a folder away as a virtual environment, or as a broker's state.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_BROKER_MARK = "master.key"


class Sources:
    """Walks the agent's folder, or a measured one.

    `withheld` are real paths that stay out, whatever name leads to them.
    """

    def __init__(
        self, folder: Path, agent_folder: Path, withheld: Collection[Path], warnings: list[str]
    ) -> None:
        self._root = folder.resolve()
        self._withheld = withheld
        self._warnings = warnings
        self._count = 0
        # Each list, with the way from its own folder to this one.
        self._rules = [(IgnoreRules.of(self._root), "")]
        if agent_folder in self._root.parents:
            way = self._root.relative_to(agent_folder)
            self._rules.append((IgnoreRules.of(agent_folder), f"{way}/"))
        if (self._root / _BROKER_MARK).exists():
            raise BadInput(
                f"{self._root} holds {_BROKER_MARK}, so it looks like a broker's folder.",
                "Keep the agent and the broker in separate folders.",
            )

    def __iter__(self) -> Iterator[tuple[str, Path | None]]:
        """Each file's relative path and real path. A folder has None for the second."""
        try:
            yield from self._walk((self._root,), "")
        except OSError as error:
            raise BadInput(
                f"Cannot read {error.filename}: {error.strerror}.",
                f"Make it readable, or list it in {IGNORE_NAME}.",
            ) from None

    def _walk(self, trail: tuple[Path, ...], above: str) -> Iterator[tuple[str, Path | None]]:
        for name in sorted(os.listdir(trail[-1])):
            relative, source = above + name, trail[-1] / name
            self._count += 1
            if self._count > MAX_ENTRIES or len(trail) > MAX_DEPTH:
                raise BadInput(
                    f"{self._root} has more than {MAX_ENTRIES:,} files or {MAX_DEPTH} levels.",
                    f"List what the agent does not need in {IGNORE_NAME}.",
                )
            if not self._admits(relative, source):
                continue
            real = self._follow(relative, source, trail) if source.is_symlink() else source
            if real and real.is_dir():
                yield relative, None
                yield from self._walk((*trail, real), f"{relative}/")
            elif real and self._is_shareable(relative, real):
                yield relative, real

    def _admits(self, relative: str, source: Path) -> bool:
        is_folder = source.is_dir()
        if (
            source in self._withheld
            or _CLUTTER.match(source.name)
            or any(rules.ignores(way + relative, is_folder=is_folder) for rules, way in self._rules)
            or (is_folder and any(os.path.exists(source / mark) for mark in _ENVIRONMENT_MARKS))
        ):
            return False
        if _CREDENTIAL_NAMES.match(source.name):
            return self._leave_out(relative, "files of that name hold credentials")
        if is_folder and os.path.exists(source / _BROKER_MARK):
            return self._leave_out(relative, "it is a broker's folder")
        return True

    def _follow(self, relative: str, link: Path, trail: tuple[Path, ...]) -> Path | None:
        """A link is copied as what it points to, if that would enter the bundle anyway."""
        real = Path(os.path.realpath(link))
        if not real.is_relative_to(self._root):
            fault = "it is a link out of the folder"
        elif not real.exists() or any(folder.is_relative_to(real) for folder in trail):
            fault = "it is a broken or circular link"
        else:
            inner = real.relative_to(self._root)
            steps = [inner, *inner.parents[:-1]]
            if all(self._admits(str(step), self._root / step) for step in steps):
                return real
            fault = "it is a link to something that is left out"
        self._leave_out(relative, fault)
        return None

    def _is_shareable(self, relative: str, real: Path) -> bool:
        if not real.is_file():
            return self._leave_out(relative, "it is a socket, a pipe or a device")
        with open(real, "rb") as file:
            start = file.read(SNIFFED_BYTES)
        if any(key.search(start) for key in _PRIVATE_KEYS) or all(
            part.search(start) for part in _PRIVATE_JWK
        ):
            return self._leave_out(relative, "it holds a private key")
        if _PACKAGE_LISTS.match(real.name) and _URL_WITH_CREDENTIALS.search(start):
            return self._leave_out(relative, "it holds a URL with credentials")
        return not is_bundle(start)

    def _leave_out(self, relative: str, reason: str) -> bool:
        self._warnings.append(f"Left out {self._root / relative}: {reason}.")
        return False
