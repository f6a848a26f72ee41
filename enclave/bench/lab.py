"""The brokers, hosts and peers that run the agent, set up on first use and removed afterwards."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from attest.base.files import sha256_of
from attest.broker.store.location import FILE_VARIABLE, URL_VARIABLE
from attest.errors import BadInput, Unavailable
from enclave.backends import get_backend
from enclave.base.home import state_folder
from enclave.base.leftovers import temporary_folder
from enclave.bench.peers import PEERS, Launcher
from enclave.bench.processes import Command, Timed, call, output_tail, server, time_command
from enclave.bench.program import Job, Program, plain_program
from enclave.bench.rounds import Failed
from enclave.bench.subject import Subject, built_in
from enclave.builder.vm import cached_image
from enclave.bundle.read import hash_bundle
from enclave.control.client import list_runs
from enclave.dev.secrets import bearer_risk, oauth_clients
from enclave.events.report import Report
from enclave.jail.spec import Mount
from enclave.manifest.exposure import exposures

DEV = "--dev"  # `sim`, with the development broker in place of a running one
POOL = "--pool"  # `sim`, through `enclave pool`
POOL_SECONDS = 60.0  # for it to boot an enclave
MAX_COPIED_BYTES = 256 * 1024 * 1024
_PREFIX = "enclave-bench-"
_IN_MEMORY = Path("/dev/shm")  # noqa: S108 (we make a private folder in it)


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
    """A broker in a process of its own, and a host enrolled with it, set up as users would.

    The broker is new and simulated, or a throwaway copy of one that this host has joined.
    Its keys and the secrets go in `private`, which must be in memory.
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
            self.as_owner("broker", "init", "--simulated")
        for name, value in subject.secrets.items():
            secret = f"{subject.manifest.agent.name}/{name}"
            self.as_owner("broker", "secret", "set", secret, "--raw", stdin=value)
        self.url = self._serve(held)
        if not copy_of:
            self.as_owner("broker", "join-token", "-o", private / "token")
            words = ["--broker", self.url, "--token", str(private / "token"), "--name", "bench"]
            tpm = [] if subject.manifest.tpm else ["--no-tpm"]
            call(enclave_command(self.host, "enrol", *words, *tpm))

    def bundle(self, backend: str, allow: Sequence[str] = ()) -> Path:
        """The subject's bundle for this backend, which is built and allowed on first use."""
        if backend not in self._bundles:
            path = self._folder / f"{backend}.bundle"
            options = [f"--backend={backend}", f"--broker={self._broker / 'identity.json'}"]
            self.as_owner("build", self._subject.manifest.path, "-o", path, *options)
            # The host is the owner here, and the grant goes when the benchmark ends.
            exposed = exposures(hash_bundle(path).config)
            waivers = [f"--waive={each.name}" for each in exposed]
            image = [f"--vm={cached_image().folder}"] if get_backend(backend).in_vm else []
            self.as_owner("broker", "allow", path, *waivers, *image, *allow)
            self._bundles[backend] = path
        return self._bundles[backend]

    def as_owner(self, *words: str | Path, stdin: bytes = b"") -> bytes:
        """Run an `enclave` command beside the broker, and return its output."""
        return call(enclave_command(self._owner, *words), stdin)

    def _serve(self, held: ExitStack) -> str:
        routes = [f"--connect-to={text}" for text in self._subject.connect_to]  # for the relay
        words = ["broker", "serve", "--listen", "127.0.0.1:0", "--json", *routes]
        log = self._folder / "broker.log"
        with log.open("wb") as file:
            broker = held.enter_context(server(enclave_command(self._owner, *words), file.fileno()))
        self.broker_pid = broker.pid
        lines = list(takewhile(lambda line: line != b"}\n", broker.stdout or ()))
        if not (url := json.loads(b"".join(lines or [b"{"]) + b"}").get("url")):
            said = output_tail(b"".join(lines) + log.read_bytes())
            raise Unavailable(f"The benchmark's broker did not start: {said}")
        return str(url)


class Lab:
    """Runs an agent, or else the built-in one, and checks every run. It lasts as long as `held`."""

    def __init__(self, subject: Subject | None, sgx_broker: Path | None, held: ExitStack) -> None:
        self.folder = held.enter_context(temporary_folder(_PREFIX))
        self._private = held.enter_context(temporary_folder(_PREFIX, _IN_MEMORY, containers=True))
        self.subject = subject or built_in(self.folder / "agent", held)
        self._held, self._sgx_broker, self._report = held, sgx_broker, self.folder / "report.json"
        self._launchers: dict[str, Launcher | str] = {}  # or why there is none
        self._deployments: dict[str, Deployment] = {}

    def lacks(self, name: str) -> str | None:
        """Why this peer or backend cannot be measured here, if it cannot."""
        if name not in self._launchers:
            self.deployment("sim").bundle("sim")  # every peer needs it, so a failure is fatal
            try:
                self._launchers[name] = self._peer(name) if name in PEERS else self._ours(name)
            except (Unavailable, Failed) as problem:
                self._launchers[name] = " ".join(str(problem).split())
        found = self._launchers[name]
        return found if isinstance(found, str) else None

    def run(self, name: str, job: Job, under: Sequence[str | Path] = ()) -> Timed:
        """One run, timed and checked. `under` is a command to start it with, such as a tracer."""
        self.lacks(name)
        if isinstance(launch := self._launchers[name], str):
            raise Failed(launch)
        self._report.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            mounts = list(self._mounts(Path(scratch)))
            command = launch(replace(job, mounts=mounts))
            command = replace(command, argv=[*under, *command.argv])
            variables, _ = self.subject.plain_secrets()  # some are only a part of a secret
            secrets = [*self.subject.secrets.values(), *variables.values()]
            timed = time_command(command, secrets=secrets)
            if not job.audit:
                self.subject.check(job.args, timed.stdout, dict(_digests(mounts)))
        if name in PEERS:
            return timed
        if name == POOL and b" cold: " in timed.stderr:
            raise Failed(f"The pool did not serve the run: {output_tail(timed.stderr)}")
        report = msgspec.json.decode(self._report.read_bytes(), type=Report)
        return replace(timed, steps=report.steps)

    def wait_for_pool(self) -> None:
        """Return once the pool of `POOL` has an enclave ready again."""
        deadline, home = time.monotonic() + POOL_SECONDS, self.deployment("sim").host
        while "waiting" not in (run["state"] for run in list_runs(home).runs):
            if time.monotonic() > deadline:
                raise Failed("The pool booted no further enclave.")
            time.sleep(0.02)

    def deployment(self, backend: str) -> Deployment:
        """The broker and host for a backend. Raises Unavailable if it cannot run here."""
        chosen = get_backend(backend)
        chosen.require(simulated_broker=not chosen.hardware)
        if chosen.hardware and self._sgx_broker is None:
            raise Unavailable("It needs a hardware broker.", "Give --sgx-broker DIR.")
        name, copy_of = ("hardware", self._sgx_broker) if chosen.hardware else ("simulated", None)
        if name not in self._deployments:
            folders = self.folder / name, self.private_dir(name)
            self._deployments[name] = Deployment(self.subject, *folders, self._held, copy_of)
        return self._deployments[name]

    @cached_property
    def program(self) -> Program:
        bundle, secrets = self.deployment("sim").bundle("sim"), self.private_dir("secrets")
        return plain_program(self.subject, bundle, self.folder / "root", secrets)

    def private_dir(self, name: str) -> Path:
        """A new folder in memory."""
        (self._private / name).mkdir()
        return self._private / name

    @cached_property
    def _bearer_risk(self) -> str | None:
        """Why no peer may hold the agent's OAuth secret, as one run with the relay shows."""
        if not (clients := oauth_clients(self.subject.manifest.secrets)):
            return None
        try:
            self.run("sim", Job(self.subject.args, audit=(audit := self.folder / "audit.jsonl")))
        except Failed as failure:
            return f"the agent must first run on sim, which failed: {failure}"
        events = [json.loads(line) for line in audit.read_bytes().splitlines()]
        audit.unlink()
        made = (each for each in events if each["metadata"]["event_code"] == "connected")
        return bearer_risk(clients, {each["unmapped"]["host"] for each in made})

    def _peer(self, name: str) -> Launcher:
        if self._bearer_risk:
            raise Unavailable(f"It is given no OAuth secret: {self._bearer_risk}.")
        launch = PEERS[name](self.program, self.private_dir(name), self._held)
        # Start Python alone first, to tell a broken runtime from an agent that fails in it.
        try:
            time_command(launch(Job(words=["-c", "pass"])), timeout=60)
        except Failed as failure:
            raise Unavailable(f"It cannot start Python here: {failure}") from None
        return launch

    def _ours(self, name: str) -> Launcher:
        env = {}
        if name == DEV:
            home, bundle = self.folder / "dev", self.folder / "dev.bundle"
            call(enclave_command(home, "build", self.subject.manifest.path, "-o", bundle, DEV))
            words, secrets, declared = [DEV], self.subject.secrets, self.subject.manifest.secrets
            env = {s.env: os.fsdecode(secrets[s.name]) for s in declared if s.env}
        else:
            deployment = self.deployment(backend := "sim" if name == POOL else name)
            home, bundle = deployment.host, deployment.bundle(backend)
            words = ["--broker", deployment.url, "--backend", backend]
        words += [f"--connect-to={text}" for text in self.subject.connect_to]
        if name == POOL:
            self._start_pool(enclave_command(home, "pool", bundle, "--size=1", *words))
            words += [POOL]
        words += [f"--report={self._report}"]

        def launch(job: Job) -> Command:
            mounts = [f"--mount={mount.target}={mount.source}" for mount in job.mounts]
            own = [*([f"--audit={job.audit}"] if job.audit else []), *mounts, "--", *job.args]
            return enclave_command(home, "run", bundle, *words, *own, env=env)

        return launch

    def _start_pool(self, command: Command) -> None:
        log = self.folder / "pool.log"
        with log.open("wb") as file:
            pool = self._held.enter_context(server(command, file.fileno()))
        deadline = time.monotonic() + POOL_SECONDS
        while b"enclave run --pool" not in (said := log.read_bytes()):
            if pool.poll() is not None or time.monotonic() > deadline:
                raise Unavailable(f"The pool did not start: {output_tail(said)}")
            time.sleep(0.02)

    def _mounts(self, scratch: Path) -> Iterator[Mount]:
        """Each run writes to a fresh copy, so all start alike and the user's files are safe."""
        written = {folder.path for folder in self.subject.manifest.files if folder.mode == "write"}
        for number, (path, source) in enumerate(self.subject.mounts.items()):
            if path in written:
                source = _copy(source, scratch / str(number))
            yield Mount(source, path, writable=path in written)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def _copy(source: Path, target: Path) -> Path:
    if not source.exists():
        target.mkdir()
        return target
    if sum(path.stat().st_size for path in _files(source)) > MAX_COPIED_BYTES:
        raise BadInput(
            f"{source} holds more than {MAX_COPIED_BYTES:,} bytes, and each run gets a copy of it.",
            "Give the benchmark a smaller folder with --mount.",
        )
    return Path(shutil.copytree(source, target, symlinks=True))


def _digests(mounts: Sequence[Mount]) -> Iterator[tuple[str, str]]:
    for mount in mounts:
        for path in _files(mount.source) if mount.writable else ():
            yield f"{mount.target}/{path.relative_to(mount.source)}", sha256_of(path)
