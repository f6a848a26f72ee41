"""Everything that can run the agent, set up on first use and removed without trace."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import msgspec

from attest.base.files import sha256_of
from attest.errors import BadInput, Unavailable
from enclave.backends import get_backend
from enclave.base.leftovers import temporary_folder
from enclave.bench.deployment import Deployment, enclave_command
from enclave.bench.peers import PEERS, Launcher
from enclave.bench.processes import Command, Timed, call, time_command
from enclave.bench.program import Job, Program, plain_program
from enclave.bench.rounds import Failed
from enclave.bench.subject import Checker, Subject, built_in
from enclave.events.report import Report, Step
from enclave.jail.spec import Mount

DEV = "--dev"  # `sim`, with the development broker in place of a running one
MAX_COPIED_BYTES = 256 * 1024 * 1024
_IN_MEMORY = Path("/dev/shm")  # noqa: S108 (we make a private folder in it)


class Run(msgspec.Struct, frozen=True):
    """One run: its timing from outside, and the steps that the runner reported."""

    timed: Timed
    steps: Sequence[Step]


class Lab:
    """Runs one agent on each peer and backend, and checks every run's output."""

    def __init__(
        self,
        subject: Subject,
        folder: Path,
        private: Path,
        held: ExitStack,
        sgx_broker: Path | None,
    ) -> None:
        self.subject, self.folder = subject, folder
        self.checker = Checker(subject)
        self._private, self._held, self._sgx_broker = private, held, sgx_broker
        self._launchers: dict[str, Launcher | str] = {}
        self._report = folder / "report.json"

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

    def run(
        self,
        name: str,
        args: Sequence[str] = (),
        *,
        network: bool = False,
        wrap: Callable[[Command], Command] = lambda command: command,
    ) -> Run:
        """One run, timed and checked."""
        self.lacks(name)
        if isinstance(launch := self._launchers[name], str):
            raise Failed(launch)
        self._report.unlink(missing_ok=True)
        with self._mounts() as mounts:
            command = wrap(launch(Job(args, network, mounts)))
            timed = time_command(command, secrets=self.subject.secrets.values())
            self.checker.check(args, timed.stdout, _digests(mounts))
        if name in PEERS:
            return Run(timed, ())
        return Run(timed, msgspec.json.decode(self._report.read_bytes(), type=Report).steps)

    def deployment(self, backend: str) -> Deployment:
        """The broker and host for a backend. Raises Unavailable if it cannot run here."""
        chosen = get_backend(backend)
        chosen.require(simulated_broker=not chosen.hardware)
        return self._hardware if chosen.hardware else self._simulated

    @cached_property
    def _simulated(self) -> Deployment:
        return self._deploy("simulated", None)

    @cached_property
    def _hardware(self) -> Deployment:
        if self._sgx_broker is None:
            raise Unavailable("It needs a hardware broker.", "Give --sgx-broker DIR.")
        return self._deploy("hardware", self._sgx_broker)

    @cached_property
    def program(self) -> Program:
        bundle = self._simulated.bundle("sim")
        return plain_program(
            self.subject, bundle, self.folder / "root", self._private_dir("secrets")
        )

    def _deploy(self, name: str, copy_of: Path | None) -> Deployment:
        return Deployment(
            self.subject, self.folder / name, self._private_dir(name), self._held, copy_of
        )

    def _private_dir(self, name: str) -> Path:
        (self._private / name).mkdir()
        return self._private / name

    def _peer(self, name: str) -> Launcher:
        program = self.program
        launch = self._held.enter_context(PEERS[name](program, self._private_dir(name)))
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
            deployment = self.deployment(name)
            home, bundle = deployment.host, deployment.bundle(name)
            words = ["--broker", deployment.url, "--backend", name]
        words += [f"--report={self._report}"]
        words += [f"--connect-to={text}" for text in self.subject.connect_to]

        def launch(job: Job) -> Command:
            mounts = [f"--mount={mount.target}={mount.source}" for mount in job.mounts]
            return enclave_command(home, "run", bundle, *words, *mounts, "--", *job.args, env=env)

        return launch

    @contextmanager
    def _mounts(self) -> Iterator[list[Mount]]:
        """Each run writes to a fresh copy, so all start alike and the user's files are safe."""
        modes = {folder.path: folder.mode for folder in self.subject.manifest.files}
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            mounts = []
            for number, (path, source) in enumerate(self.subject.mounts.items()):
                if modes[path] == "write":
                    source = _copy(source, Path(scratch, str(number)))
                mounts.append(Mount(source, path, writable=modes[path] == "write"))
            yield mounts


@contextmanager
def open_lab(subject: Subject | None, sgx_broker: Path | None = None) -> Iterator[Lab]:
    """Set up a lab for `subject` or for the built-in agent, and remove it afterwards."""
    with ExitStack() as held:
        folder = held.enter_context(temporary_folder("enclave-bench-"))
        in_memory = temporary_folder("enclave-bench-", _IN_MEMORY, containers=True)
        private = held.enter_context(in_memory)
        subject = subject or held.enter_context(built_in(folder / "agent"))
        yield Lab(subject, folder, private, held, sgx_broker)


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


def _digests(mounts: Sequence[Mount]) -> dict[str, str]:
    digests = {}
    for mount in mounts:
        for path in _files(mount.source) if mount.writable else ():
            digests[f"{mount.target}/{path.relative_to(mount.source)}"] = sha256_of(path)
    return digests
