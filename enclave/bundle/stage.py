"""Turns a bundle into the tree that a run starts from, and measures exactly that tree.

Hashing a bundle takes longer than a whole run. So it is measured once, while it is copied to a
private folder, and later runs check only that no inode of the bundle or the copy has changed: the
kernel moves `ctime` on every write, and no call sets it back.

    stages/DIGEST.RANDOM/root       the copy
    stages/DIGEST.RANDOM/measured   what hashing it showed
    stages/DIGEST.RANDOM/seal       the paths of those and their fingerprint, written last
    stages/DIGEST.RANDOM/from-XXXX  marks a bundle file that was found to have this digest
    stages/DIGEST.RANDOM/enclave    its MRENCLAVE, if it is for Gramine
    stages/DIGEST.RANDOM/room       with [exec], the clean room's view of the copy

A run holds a shared lock on its copy's folder, and only a copy that nobody holds is collected.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from attest.base.files import locked_folder
from attest.errors import Unavailable
from enclave.base.home import make_private, state_folder
from enclave.bundle.index import ROOM, Entry, decode_config, parents
from enclave.bundle.read import open_bundle
from enclave.config import BundleConfig
from enclave.contract import layout

FORMAT = 2
MAX_IDLE_COPIES = 8
MAX_IDLE_SECONDS = 14 * 24 * 3600
MAX_MARKS = 64
CLOCK_TICK_NS = 20_000_000  # two writes this close together may get one ctime
_SHARED_IF_FREE = fcntl.LOCK_SH | fcntl.LOCK_NB

ENVIRONMENT = {
    "PATH": "/usr/bin",
    "HOME": "/tmp",  # noqa: S108 (private to the run)
    "USER": "agent",
    "SSL_CERT_FILE": layout.CA_BUNDLE,
    "REQUESTS_CA_BUNDLE": layout.CA_BUNDLE,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": layout.CA_BUNDLE,
}


class StagedBundle(msgspec.Struct, frozen=True):
    """A bundle's measured copy, from which runs start."""

    digest: str  # of the index; the measurement, unless the bundle is for Gramine
    config: BundleConfig
    root: Path
    seal: bytes = b""  # as it was when the copy was found intact
    source: Path = Path()  # the file that it was copied from

    def is_intact(self) -> bool:
        """Whether the copy is still what was measured. It takes a `stat` of each file."""
        seal = msgspec.json.decode(self.seal, type=_Seal)
        with suppress(OSError), locked_folder(self.root.parent, _SHARED_IF_FREE) as folder:
            return seal.fingerprint == _fingerprint(folder, seal.paths)
        return False

    def holds(self, path: str) -> bool:
        """Whether the bundle has a file at this path in the guest."""
        return os.path.isfile(f"{self.root}{path}")

    def read(self, path: str) -> bytes:
        return Path(f"{self.root}{path}").read_bytes()

    def room(self) -> "StagedBundle":
        """The clean room of a bundle that has [exec], as a bundle of its own."""
        folder = self.root.with_name("room")
        config = decode_config(self.read(ROOM + layout.CONFIG))
        return StagedBundle((folder / "digest").read_text(), config, folder / "root")

    def measured(self) -> tuple[list[Entry], list[str]]:
        """The files as they were hashed, and the paths at which the bundle's index differed."""
        stored = self.root.with_name("measured").read_bytes()
        return msgspec.json.decode(stored, type=tuple[list[Entry], list[str]])


class _Seal(msgspec.Struct, frozen=True):
    format: int
    fingerprint: str
    paths: list[str]


@contextmanager
def stage(path: Path) -> Iterator[StagedBundle]:
    """Yield the measured copy of a bundle, which stays in place until the block ends."""
    stages = _stages()
    with ExitStack() as held:
        with open_bundle(path) as bundle:
            try:
                copy = _known_copy(stages, bundle, held) or _measure(stages, bundle, path, held)
            except OSError as error:
                raise Unavailable(
                    f"Cannot copy {path} to {stages}: {error.strerror}.",
                    "Make room there, or set ENCLAVE_HOME to another folder.",
                ) from None
        yield _staged(copy, path)


@contextmanager
def stage_if_known(path: Path) -> Iterator[StagedBundle | None]:
    """As `stage`, but yield None if the bundle has to be measured, which is slow."""
    with ExitStack() as held:
        with open_bundle(path) as bundle:
            copy = _known_copy(_stages(), bundle, held)
        yield _staged(copy, path) if copy else None


def launch_command() -> tuple[list[str], dict[str, str]]:
    """The guest's argv and environment.

    The manifest's `env` is left for the guest to apply once it has attested: `LD_PRELOAD` there
    would otherwise run the agent's code first.
    """
    return [layout.PYTHON, "-I", "-S", layout.BOOT_SCRIPT], dict(ENVIRONMENT)


def _stages() -> Path:
    return make_private(state_folder() / "stages")


def _staged(copy: Path, source: Path) -> StagedBundle:
    root = copy / "root"
    config = decode_config(Path(f"{root}{layout.CONFIG}").read_bytes())
    digest, seal = copy.name.partition(".")[0], (copy / "seal").read_bytes()
    return StagedBundle(digest, config, root, seal, source)


def _known_copy(stages: Path, bundle: int, held: ExitStack) -> Path | None:
    mark = _mark(os.fstat(bundle))
    copies = [stages / name for name in os.listdir(stages)]
    return _hold_intact([copy for copy in copies if os.path.exists(f"{copy}/{mark}")], held)


def _measure(stages: Path, bundle: int, path: Path, held: ExitStack) -> Path:
    from enclave.bundle import archive  # tarfile stays off the path of later runs

    with locked_folder(stages):
        if copy := _known_copy(stages, bundle, held):  # made while we waited
            return copy
        before = os.fstat(bundle)
        _wait_past(before.st_ctime_ns)
        if any(stages.glob(f"{archive.claimed_digest(bundle, path)}.*")):
            digest = archive.read_archive(bundle, path).digest
            copy = _hold_intact(list(stages.glob(f"{digest}.*")), held)
        copy = copy or _make_copy(stages, bundle, path, held)
        if _mark(os.fstat(bundle)) == _mark(before):
            for old in list(copy.glob("from-*"))[MAX_MARKS:]:
                old.unlink()
            (copy / _mark(before)).touch()
        _collect(stages)
        return copy


def _make_copy(stages: Path, bundle: int, path: Path, held: ExitStack) -> Path:
    import shutil

    from enclave.bundle.archive import read_archive

    partial = stages / f"partial.{os.urandom(6).hex()}"
    partial.mkdir()
    try:
        measured = read_archive(bundle, path, copy_to=partial / "root")
        files = [entry.path for entry in measured.entries]
        inside = {*files, *(folder for file in files for folder in parents(file))}
        record = msgspec.json.encode((measured.entries, measured.altered))
        (partial / "measured").write_bytes(record)
        paths = ["measured", "root", *(f"root{path}" for path in sorted(inside))]
        if measured.config.exec:
            from enclave.bundle.room_view import link_room

            paths += link_room(partial, measured.entries)
        folder = held.enter_context(locked_folder(partial, fcntl.LOCK_SH))
        seal = _Seal(FORMAT, _fingerprint(folder, paths), paths)
        (partial / "seal").write_bytes(msgspec.json.encode(seal))
        _wait_past((partial / "seal").stat().st_ctime_ns)
        return partial.rename(stages / f"{measured.digest}{partial.suffix}")
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def _hold_intact(copies: list[Path], held: ExitStack) -> Path | None:
    for copy in copies:
        with ExitStack() as attempt, suppress(OSError, ValueError):
            folder = attempt.enter_context(locked_folder(copy, _SHARED_IF_FREE))
            seal = msgspec.json.decode((copy / "seal").read_bytes(), type=_Seal)
            if seal.format == FORMAT and seal.fingerprint == _fingerprint(folder, seal.paths):
                os.utime(folder)  # its last use, for the collector
                held.enter_context(attempt.pop_all())
                return copy
            (copy / "seal").unlink()
    return None


def _fingerprint(folder: int, paths: list[str]) -> str:
    """Changes with any file's bytes or mode, and with any name in any folder."""
    states = (os.lstat(path, dir_fd=folder) for path in paths)
    inodes = msgspec.json.encode([(s.st_ino, s.st_size, s.st_ctime_ns) for s in states])
    # The copy is never synced, so after a crash its inodes could be right and its bytes not.
    return hashlib.sha256(inodes + Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()


def _mark(state: os.stat_result) -> str:
    return f"from-{state.st_dev}-{state.st_ino}-{state.st_size}-{state.st_ctime_ns}"


def _wait_past(ctime_ns: int) -> None:
    """Return once any further write is sure to get a later ctime."""
    tick = CLOCK_TICK_NS if ctime_ns % 10**9 else 10**9 + CLOCK_TICK_NS  # some keep whole seconds
    time.sleep(max(0, min(tick, ctime_ns + tick - time.time_ns())) / 1e9)


def _collect(stages: Path) -> None:
    import shutil

    kept = 0
    for copy in sorted(stages.iterdir(), key=os.path.getmtime, reverse=True):
        sealed = (copy / "seal").exists() and not copy.name.startswith("partial.")
        recent = time.time() - copy.stat().st_mtime < MAX_IDLE_SECONDS
        if sealed and recent and kept < MAX_IDLE_COPIES:
            kept += 1
            continue
        with suppress(OSError), locked_folder(copy, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(copy)
