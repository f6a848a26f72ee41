"""Runs uv, with those of its usual settings and variables that are safe."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.builder.packages.gate import Gate
from enclave.builder.packages.uv_settings import environment_for_uv

MAX_MESSAGE = 4000
_POLL_SECONDS = 0.02

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s#`)]*")


def without_credentials(text: str) -> str:
    """Remove the user, password and query from each URL in `text`."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


class Uv(msgspec.Struct, frozen=True):
    """How to run uv for one build."""

    python: str | None
    folder: Path  # where it looks for its settings, and where relative paths start
    environment: Mapping[str, str]
    step: Callable[[str], None]  # raises once the build has been cancelled

    def without_settings(self) -> "Uv":
        """With none of uv's variables. Add --no-config to pass over its files too."""
        bare = {name: value for name, value in self.environment.items() if name[:3] != "UV_"}
        return msgspec.structs.replace(self, environment=bare)

    def run(
        self,
        words: Sequence[str],
        stdin: Iterable[str],
        failure: str,
        remedy: str,
        gate: Gate | None = None,
    ) -> str:
        """Return its output. Give addresses in `stdin`, because any user can read `words`.

        It runs no package's code: without a `gate`, it takes only wheels.
        """
        from uv import find_uv_bin

        try:
            program = find_uv_bin()
        except FileNotFoundError:
            raise Unavailable("uv is missing.", "Install enclave-runner again.") from None
        configured = None if "--no-config" in words else self.folder
        environment = environment_for_uv(self.environment, configured)
        options = ["--no-python-downloads", "--no-progress", "--color=never"]
        if self.python and not any(word.startswith("--python=") for word in words):
            options += ["--python", str(gate.python if gate else self.python)]
        if words[0] == "pip":
            # uv's cache keeps built wheels apart by their settings. So these are never the user's.
            options += [f"--config-setting=enclave-runner={'jailed' if gate else 'none'}"]
            options += ["--no-build-isolation" if gate else "--no-build"]
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            given.write("\n".join(stdin).encode())
            given.seek(0)
            with subprocess.Popen(
                [program, *words, *options],
                stdin=given,
                stdout=output,
                stderr=errors,
                cwd=self.folder,
                env=environment,
            ) as uv:
                try:
                    while uv.returncode is None:
                        self.step("")
                        if gate:
                            gate.serve(_POLL_SECONDS)
                        with suppress(subprocess.TimeoutExpired):
                            uv.wait(0 if gate else _POLL_SECONDS)
                finally:
                    uv.kill()
            if uv.returncode:
                errors.seek(0)
                cause = without_credentials(errors.read().decode(errors="replace")).strip()
                raise BadInput(f"{failure}. uv says:\n{cause[:MAX_MESSAGE]}", remedy)
            output.seek(0)
            return output.read().decode()
