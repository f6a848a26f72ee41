"""A real broker in a process of its own, and a host enrolled with it, set up as users would."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

from attest.broker.store.location import FILE_VARIABLE, URL_VARIABLE
from attest.errors import Unavailable
from enclave.base.home import state_folder
from enclave.bench.processes import Command, call, output_tail, server
from enclave.bench.subject import Subject
from enclave.bundle.read import hash_bundle
from enclave.manifest.exposure import exposures


def enclave_command(home: Path, *words: str | Path, env: Mapping[str, str] = {}) -> Command:
    """The `enclave` command as a user starts it, with its state in `home`."""
    script = Path(sys.executable).with_name("enclave")
    program = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "enclave"]
    env = {**os.environ, **env, "ENCLAVE_HOME": str(home)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or a checkout would be compiled anew in every run
    for name in (URL_VARIABLE, FILE_VARIABLE):  # or our throwaway broker would use a real database
        env.pop(name, None)
    return Command([*program, *words], env, Path.cwd())


class Deployment:
    """A new simulated broker, or a throwaway copy of one that this host has joined.

    The broker's keys and the secrets go in `private`, which must be in memory.
    """

    def __init__(
        self, subject: Subject, folder: Path, private: Path, held: ExitStack, copy_of: Path | None
    ) -> None:
        self._subject, self._folder, self._owner = subject, folder, private
        self._broker = private / "broker"
        self._bundles: dict[str, Path] = {}
        self.host = state_folder() if copy_of else folder / "host"
        folder.mkdir()
        if copy_of:
            shutil.copytree(copy_of, self._broker)
        else:
            self._as_owner("broker", "init", "--simulated")
        for name, value in subject.secrets.items():
            secret = f"{subject.manifest.agent.name}/{name}"
            self._as_owner("broker", "secret", "set", secret, "--raw", stdin=value)
        self.url = held.enter_context(self._serving())
        if not copy_of:
            self._as_owner("broker", "join-token", "-o", private / "token")
            words = ["--broker", self.url, "--token", str(private / "token"), "--name", "bench"]
            tpm = [] if subject.manifest.tpm else ["--no-tpm"]
            call(enclave_command(self.host, "enrol", *words, *tpm))

    def bundle(self, backend: str) -> Path:
        """The subject's bundle for this backend, which is built and allowed on first use."""
        if backend not in self._bundles:
            path = self._folder / f"{backend}.bundle"
            options = [f"--backend={backend}", f"--broker={self._broker / 'identity.json'}"]
            self._as_owner("build", self._subject.manifest.path, "-o", path, *options)
            # The host is the owner here, and the grant goes when the benchmark ends.
            exposed = exposures(hash_bundle(path).config)
            self._as_owner("broker", "allow", path, *(f"--waive={each.name}" for each in exposed))
            self._bundles[backend] = path
        return self._bundles[backend]

    def _as_owner(self, *words: str | Path, stdin: bytes = b"") -> None:
        call(enclave_command(self._owner, *words), stdin)

    @contextmanager
    def _serving(self) -> Iterator[str]:
        routes = [f"--connect-to={text}" for text in self._subject.connect_to]  # for the relay
        words = ["broker", "serve", "--listen", "127.0.0.1:0", "--json", *routes]
        serve = enclave_command(self._owner, *words)
        log = self._folder / "broker.log"
        with log.open("wb") as file, server(serve, file.fileno()) as broker:
            lines = list(takewhile(lambda line: line != b"}\n", broker.stdout or ()))
            if not (url := json.loads(b"".join(lines or [b"{"]) + b"}").get("url")):
                said = output_tail(b"".join(lines) + log.read_bytes())
                raise Unavailable(f"The benchmark's broker did not start: {said}")
            yield url
