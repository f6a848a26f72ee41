"""Says which helpers and data belong to a program, and where each goes in the bundle.

No package database is asked, so that a program from anywhere is treated alike. Settings are never
taken: nothing comes from /etc, /var or a home folder's own files, where credentials lie.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from enclave.builder import recognition
from enclave.builder.machine.search import Program
from enclave.bundle.index import is_within
from enclave.bundle.layers import Layer

MOVED = "/usr/lib/programs"
IN_PLACE = ("/usr", "/opt")

_DATA_FOLDER = r"/usr/(?:local/)?(?:share|libexec|lib(?:/x86_64-linux-gnu|64)?+)"
_NAMED = re.compile(rf"{_DATA_FOLDER}/[\w+-][\w./+-]*".encode())
_OWN_FOLDER = re.compile(rf"(?:{_DATA_FOLDER}|/opt)/[^/]+")
_NODE_PACKAGE = re.compile(r".*?/node_modules/(?:@[^/]+/)?[^/]+")
# Folders that many packages share, and what the bundle has its own of.
_NOBODYS = re.compile(
    rf"{_DATA_FOLDER}/(?:(?:doc|man|info|locale|i18n|gconv|zoneinfo|terminfo|debug|ssl|programs"
    r"|ca-certificates|python[\d.]*|bash-completion|systemd|os-release)(?:/.*)?"
    r"|(?:misc|node_modules|lib[^/]*\.so[\d.]*)|x86_64-linux-gnu)"
)


class Installation:
    """Where a program's files lie on this machine, and where they will lie in the bundle."""

    def __init__(self, program: Program) -> None:
        self._program = program
        folder = program.source.parent
        self._package = _NODE_PACKAGE.match(str(folder))
        self._has_bin = folder.name in ("bin", "sbin")
        self.prefix = str(folder.parent if self._has_bin else folder)
        if self._package:
            self.prefix = self._package[0]
        elif self.prefix == "/":  # a machine whose /bin is not /usr/bin
            self.prefix = "/usr"
        self.is_moved = not any(is_within(self.prefix, each) for each in IN_PLACE)
        self.is_conda = os.path.isdir(f"{self.prefix}/conda-meta")
        self._new_prefix = f"{MOVED}/{program.name}" if self.is_moved else self.prefix
        if self._package and self.is_moved:  # so that two programs of one package share it
            self._new_prefix = f"/usr/lib{self.prefix[self.prefix.index('/node_modules/') :]}"

    def in_bundle(self, source: Path) -> str:
        if is_within(str(source), self.prefix):
            return self._new_prefix + str(source).removeprefix(self.prefix)
        return str(source)

    def relocated(self, data: bytes) -> bytes:
        """Do again what conda did when it wrote its folder into a file, for the bundle's folder."""
        old, new = os.fsencode(self.prefix), os.fsencode(self._new_prefix)
        if not (self.is_conda and old in data):
            return data
        if b"\0" not in data:
            return data.replace(old, new)

        def padded(found: re.Match[bytes]) -> bytes:
            text = found[1].replace(old, new)
            return text.ljust(len(found[0]), b"\0") if len(text) < len(found[0]) else found[0]

        return re.sub(rb"(%b[^\0]*)\0+" % re.escape(old), padded, data)

    def own_folders(self) -> Iterator[Path]:
        """The folders that bear its name, or else the one that is wholly its own."""
        shared = self.is_moved or (self._has_bin and is_within(self.prefix, "/opt"))
        if self._package or (_OWN_FOLDER.match(self.prefix) and not shared):
            yield Path(self.prefix)
            return
        parents = ["lib", "lib/x86_64-linux-gnu", "libexec"]
        if not self.prefix.endswith("/.local"):  # there, `share` holds the user's own data
            parents.append("share")
        for parent in parents if self._has_bin else ():
            for name in (self._program.name, f"{self._program.name}-core"):
                yield Path(f"{self.prefix}/{parent}/{name}")

    def files(self, layer: Layer, top: Path) -> Iterator[Path]:
        """The files at or below `top` that may be published, through links that stay in bounds."""
        bounds = [Path("/usr"), self._program.source, *self.own_folders()]
        pending: list[tuple[Path, tuple[Path, ...]]] = [(top, ())]
        while pending:
            path, above = pending.pop()
            layer.depend_on(path)
            real = Path(os.path.realpath(path))
            if (
                not any(map(real.is_relative_to, bounds))
                or not os.path.exists(real)
                or real in above
            ):
                continue
            if _NOBODYS.fullmatch(str(path)) or recognition.by_name(path.name):
                continue
            if why := self._why_private(real):
                layer.summary.warnings.append(f"{path} was left out of the bundle: {why}.")
            elif real.is_dir():
                pending += [(each, (*above, real)) for each in sorted(path.iterdir(), reverse=True)]
            elif real.is_file():
                yield path

    def _why_private(self, real: Path) -> str | None:
        if not os.access(real, os.R_OK) or not (
            self.is_moved or real.stat().st_mode & stat.S_IROTH
        ):
            return "not every user may read it"
        is_packaged = real.is_relative_to("/usr") and not real.is_relative_to("/usr/local")
        found = real.is_file() and not is_packaged and recognition.by_content(real)
        return found.reason if found and found.confidential else None


def named_in(data: bytes) -> Iterator[Path]:
    """The system's data that a program or a library names, such as /usr/share/misc/magic."""
    # Not a look-behind in the pattern, which would make the search many times slower.
    names = {m[0] for m in _NAMED.finditer(data) if not data[m.start() - 1 : m.start()].isalnum()}
    for name in sorted(names):
        path = os.path.normpath(name.decode())
        if _OWN_FOLDER.match(path):
            yield Path(path)
            if os.path.isdir(os.path.dirname(path)):  # it may add an ending, such as `.mgc`
                yield from sorted(Path(path).parent.glob(f"{os.path.basename(path)}.[a-z]*"))
