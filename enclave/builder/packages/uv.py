"""Runs uv, which reads its usual settings and variables."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable

MAX_MESSAGE = 4000

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s#`)]*")


def without_credentials(text: str) -> str:
    """Remove the user, password and query from each URL in `text`."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


class Uv(msgspec.Struct, frozen=True):
    """How to run uv for one build."""

    python: str
    folder: Path  # where it looks for its settings, and where relative paths start
    environment: Mapping[str, str]
    step: Callable[[str], None]  # raises once the build has been cancelled

    def run(self, words: Iterable[str], stdin: Iterable[str], failure: str, remedy: str) -> str:
        """Return its output. Give addresses in `stdin`, because any user can read `words`."""
        from uv import find_uv_bin

        try:
            program = find_uv_bin()
        except FileNotFoundError:
            raise Unavailable("uv is missing.", "Install enclave-runner again.") from None
        environment = dict(self.environment)
        for name in ("UV_CONFIG_FILE", "UV_CACHE_DIR"):
            if environment.get(name):
                environment[name] = os.path.abspath(environment[name])
        python = ["--python", self.python, "--no-python-downloads"]
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            given.write("\n".join(stdin).encode())
            given.seek(0)
            with subprocess.Popen(
                [program, *words, *python, "--no-progress", "--color=never"],
                stdin=given,
                stdout=output,
                stderr=errors,
                cwd=self.folder,
                env=environment,
            ) as uv:
                try:
                    while uv.returncode is None:
                        self.step("")
                        with suppress(subprocess.TimeoutExpired):
                            uv.wait(0.02)
                finally:
                    uv.kill()
            if uv.returncode:
                errors.seek(0)
                cause = without_credentials(errors.read().decode(errors="replace")).strip()
                raise BadInput(f"{failure}. uv says:\n{cause[:MAX_MESSAGE]}", remedy)
            output.seek(0)
            return output.read().decode()
