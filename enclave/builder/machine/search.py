"""Finds each of the manifest's `programs`, and those that they need, without running any."""

import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.builder.libraries import ELF_MAGIC

MAX_SHEBANG_BYTES = 256  # as in Linux

# git's `submodule` is a shell script, and `clone --recurse-submodules` runs it.
_COMPANIONS = {"git": ("basename", "sed")}


class Program(msgspec.Struct, frozen=True):
    """A program of this machine."""

    name: str
    source: Path  # with links resolved
    # For a script: the program that runs it, and the words that come before the script's path.
    shebang: tuple[str, ...] = ()


def on_path(name: str) -> str | None:
    """A relative entry of PATH would make the choice depend on where the build was started."""
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def find_programs(
    names: Iterable[str], provided: Collection[str], writable: Collection[Path]
) -> list[Program]:
    """Return them, each after what it needs. The bundle already has the `provided` names."""
    found: dict[str, Program] = {}
    seen = set(provided)

    def find(name: str, wanted_by: str = "") -> None:
        if (short := os.path.basename(name)) in seen:
            return
        seen.add(short)
        path = on_path(name)
        if path is None:
            raise Unavailable(
                f"{wanted_by or 'The manifest'} needs the program {name}, which "
                f"{'this machine lacks' if '/' in name else 'is not on PATH'}.",
                "Install it, or put its folder on PATH for the build.",
            )
        _check_place(short, Path(path), writable)
        shebang = _shebang(short, path)
        for other in (*shebang[:1], *_COMPANIONS.get(short, ())):
            find(other, short)
        found[short] = Program(short, Path(path).resolve(), shebang)

    for name in sorted(names):
        find(name)
    return list(found.values())


def _check_place(name: str, path: Path, writable: Collection[Path]) -> None:
    if path.parent.name == "shims" or path.resolve().name in ("volta-shim", "rustup", "snap"):
        raise BadInput(
            f"{path} only picks a version of {name} from elsewhere on this machine.",
            f"For the build, put the folder of the real {name} first on PATH.",
        )
    places = (path.parent.resolve(), path.resolve())
    for folder in writable:
        if any(place.is_relative_to(folder.resolve()) for place in places):
            raise BadInput(
                f"{path} lies in {folder}, which the agent can write to.",
                "Take that folder off PATH.",
            )


def _shebang(name: str, path: str) -> tuple[str, ...]:
    try:
        with open(path, "rb") as file:
            line = file.readline(MAX_SHEBANG_BYTES)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Make it readable.") from None
    if line.startswith(ELF_MAGIC):
        return ()
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        # Where `env` is given more than options, its own line must stay as it is.
        command = [word for word in words[1:] if word[0] != "-" and "=" not in word]
        words = command[:1]
    if not words or line.endswith(b"\r\n"):
        raise BadInput(
            f"{path} is not a program for Linux, nor a script whose first line names one.",
            "A script starts with a line like #!/bin/sh, and has Unix line endings.",
        )
    if os.path.basename(words[0]).startswith("python"):
        if os.path.exists(Path(words[0]).parent.parent / "pyvenv.cfg") and "/" in words[0]:
            raise BadInput(
                f"{path} belongs to a Python package in a virtual environment.",
                f"Take {name} out of `programs`, and add its package to the requirements.",
            )
        words[0] = "python3"  # a bundle has one Python
    return tuple(words)
