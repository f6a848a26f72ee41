"""An owner and a host that share no files, set up with the commands that users type."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from tests.postgres import on_chosen_store
from tests.support import ENCLAVE, enclave


def succeed(done):
    """The stdout of a command, which must have exited with 0."""
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


class Deployment:
    """A simulated broker in the owner's folder, and an empty folder for the host."""

    def __init__(self, folder: Path, *, any_store=True):
        self.owner, self.host = folder / "owner", folder / "host"
        self.owner.mkdir()
        self.host.mkdir()
        self.broker = self.owner / "state" / "broker"
        self.host_env = {"ENCLAVE_HOME": self.host / "state", "ENCLAVE_CACHE": self.host / "cache"}
        if any_store:
            on_chosen_store(self.broker)
        self.as_owner("broker", "init", "--simulated")

    def as_owner(self, *words, stdin=""):
        env = {"ENCLAVE_HOME": self.owner / "state"}
        return succeed(enclave(*words, env=env, stdin=stdin, cwd=self.owner))

    def as_host(self, *words, **options):
        return enclave(*words, env=self.host_env, cwd=self.host, **options)

    def ship(self, name) -> Path:
        return Path(shutil.move(self.owner / name, self.host / name))

    def publish(self, manifest, name, *allow_options) -> Path:
        self.as_owner("build", manifest, "-o", name, "--broker", self.broker / "identity.json")
        self.as_owner("broker", "allow", name, *allow_options)
        return self.ship(name)

    def enrol(self, url):
        self.as_owner("broker", "join-token", "-o", "token")
        words = ["--broker", url, "--token", self.ship("token"), "--name", "the-host"]
        succeed(self.as_host("enrol", *words))

    @contextmanager
    def serving(self, listen="127.0.0.1:0", *options):
        command = [*ENCLAVE, "broker", "serve", "--dir", self.broker, "--listen", listen, "--json"]
        command += options
        with (
            open(self.owner / "broker.log", "ab") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
        ):
            try:
                lines = takewhile(lambda line: line != "}\n", server.stdout)
                self.listening = json.loads("".join(lines) + "}")
                yield self.listening["url"]
            finally:
                server.terminate()
