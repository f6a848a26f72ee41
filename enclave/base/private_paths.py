"""The files and folders that our commands have read as confidential, or written.

A build leaves them out. Each gets an extended attribute, which outlasts a move or a change of
ENCLAVE_HOME, and a record of its path under ENCLAVE_HOME, which outlasts an editor that replaces
the file. Neither holds anything of the content.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from attest.errors import Unavailable
from enclave.base.home import state_folder

Kind = Literal["secret", "plaintext", "mount", "output"]

REASONS: dict[Kind, str] = {
    "secret": "it was given to enclave as a secret or a credential",
    "plaintext": "it is the plaintext of a sealed folder",
    "mount": "it was mounted in a run",
    "output": "enclave wrote it",
}
CONFIDENTIAL: tuple[Kind, ...] = ("secret", "plaintext")
ATTRIBUTE = "user.enclave-runner.private"
KEPT_SECONDS = 30 * 24 * 3600  # a path that is gone is forgotten this long after its last use


def remember(path: str | os.PathLike[str] | None, kind: Kind) -> None:
    """Keep `path` out of every later build. Only a mount need not exist yet."""
    if not path:
        return
    real = Path(os.path.realpath(path))
    if not (os.path.isfile(real) or os.path.isdir(real) or kind == "mount"):
        return  # a pipe, a terminal, or an open file that has no name
    if marked(real) not in (kind, *CONFIDENTIAL):
        with suppress(OSError):  # not every file system has attributes
            os.setxattr(real, ATTRIBUTE, kind.encode())
    if kind == "output" and marked(real):
        return  # enough: a file that someone else puts in its place is no longer ours
    entry = _entry(real, kind)
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.parent.mkdir(mode=0o700, exist_ok=True)
        is_new = not entry.exists()
        # Never truncated, so that a build which reads it meanwhile sees the whole path.
        with open(os.open(entry, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(os.fsencode(real))
        if is_new and entry.name.startswith("00"):  # a host that never builds drops old ones too
            remembered()
    except OSError as error:
        # A service's credential comes on a read-only mount, in a container with no home.
        is_credential = kind == "secret" and os.statvfs(real).f_flag & os.ST_RDONLY
        if kind in CONFIDENTIAL and not is_credential and marked(real) not in CONFIDENTIAL:
            raise Unavailable(
                f"Cannot note in {_folder()} that {real} is confidential: {error.strerror}.",
                "Set ENCLAVE_HOME to a folder that you can write to.",
            ) from None


def forget(path: Path) -> None:
    """Undo `remember`."""
    real = Path(os.path.realpath(path))
    for kind in REASONS:
        _entry(real, kind).unlink(missing_ok=True)
    if marked(real):
        os.removexattr(real, ATTRIBUTE)


def marked(path: Path) -> Kind | None:
    """What the file's own attribute says, whichever ENCLAVE_HOME it was remembered under."""
    try:
        kind = os.getxattr(path, ATTRIBUTE).decode(errors="replace")
    except OSError:
        return None
    return kind if kind in REASONS else None


def remembered() -> dict[Path, Kind]:
    """Every real path that is noted under this ENCLAVE_HOME, with its most confidential kind."""
    paths: dict[Path, Kind] = {}
    for kind in REASONS:
        for entry in _folder().glob(f"*.{kind}"):
            with suppress(FileNotFoundError):
                path = Path(os.fsdecode(entry.read_bytes()))
                if os.path.lexists(path) or time.time() - entry.stat().st_mtime < KEPT_SECONDS:
                    paths.setdefault(path, kind)
                else:
                    entry.unlink()
    return paths


def _entry(real: Path, kind: Kind) -> Path:
    return _folder() / f"{hashlib.sha256(os.fsencode(real)).hexdigest()}.{kind}"


def _folder() -> Path:
    return state_folder() / "private-paths"
