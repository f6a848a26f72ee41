"""Remembers which files a command reads as confidential or writes, so that no build takes them in.

Options are recognised by name, so a new command with `--output` or `--credential` is covered too.
`seal` and `unseal` remember their plaintext themselves.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

from enclave.base.private_paths import Kind, remember

SECRET_OPTIONS = ("credential", "token", "key", "signing_key")
SECRET_VARIABLES = ("ENCLAVE_MASTER_KEY_FILE", "ENCLAVE_STORE_URL_FILE")
# These take NAME=PATH.
PAIR_OPTIONS: dict[str, Kind] = {"secret": "secret", "mount": "mount"}
# Some of these are only read by some commands. What counts is whether the file changes.
OUTPUT_OPTIONS = (
    *("output", "file", "report", "receipt", "audit"),
    *("html", "svg", "ocsf", "save_head", "signing_request"),
)


@contextmanager
def remembering(arguments: argparse.Namespace, *, is_ours: bool) -> Iterator[None]:
    """Surround a command. With `is_ours`, the files that its output is redirected to count too."""
    given = vars(arguments)
    secrets = [*map(given.get, SECRET_OPTIONS), *map(os.environ.get, SECRET_VARIABLES)]
    for secret in secrets:
        if isinstance(secret, str | os.PathLike) and os.path.isfile(secret):
            remember(secret, "secret")
    for name, kind in PAIR_OPTIONS.items():
        for pair in given[name] if isinstance(given.get(name), list) else ():
            path = os.path.expanduser(pair.partition("=")[2])
            # Only a real file: a secret's value may have been typed here by mistake.
            if kind == "mount" or os.path.isfile(path):
                remember(path, kind)
    for stream in ("/dev/stdout", "/dev/stderr") if is_ours else ():
        remember(stream, "output")

    outputs = [path for path in map(given.get, OUTPUT_OPTIONS) if isinstance(path, os.PathLike)]
    before = [_version(path) for path in outputs]
    try:
        yield
    finally:
        for path, version in zip(outputs, before, strict=True):
            # A folder that was there already may hold the user's own files too.
            if _version(path) not in (None, version) and not (version and os.path.isdir(path)):
                remember(path, "output")


def _version(path: os.PathLike[str]) -> tuple[int, int, int] | None:
    try:
        state = os.stat(path)
    except OSError:
        return None
    return state.st_ino, state.st_size, state.st_mtime_ns
