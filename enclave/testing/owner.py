"""The owner's part in a test of a sealed agent."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec import field
from msgspec.structs import asdict

from attest.broker.runs.jobs import SealedInput
from attest.errors import BadInput
from attest.identity import BrokerIdentity
from enclave.contract.sealed.archive import CONSOLE
from enclave.contract.sealed.envelope import new_key
from enclave.events.report import Result
from enclave.manifest import Manifest
from enclave.owner.keys import OwnerKey
from enclave.owner.opening import Origin, unseal
from enclave.owner.orders import Candidate
from enclave.owner.sealing import seal
from enclave.run.runner import PathLike

# A sealed folder's plain contents: a folder, or each file's contents by its relative path.
Plain = PathLike | Mapping[str, bytes | str]


class SimulatedResult(Result, frozen=True):
    """A run's result, with what only its owner could read."""

    outputs: dict[str, Path] = field(default_factory=dict)  # unsealed, by their path inside
    left_out: tuple[str, ...] = ()  # what the guest could not seal, such as links


class Owner:
    """Seals one run's inputs and opens its outputs. The runner is given only ciphertext."""

    def __init__(
        self,
        manifest: Manifest,
        home: Path,
        root: Path,
        mounts: Mapping[str, Path],
        inputs: Mapping[str, Plain],
    ) -> None:
        self._key, self._console = OwnerKey([new_key()]), manifest.agent.console
        self.mounts = {**manifest.host_folders, **mounts}
        self.inputs: dict[str, SealedInput] = {}
        self.recipients: dict[str, list[str]] = {}
        modes = {folder.path: folder.mode for folder in manifest.files if folder.sealed}
        given = {os.path.normpath(path): plain for path, plain in inputs.items()}
        if unknown := sorted(given.keys() - modes.keys()):
            raise BadInput(
                f"The manifest has no sealed folder at {', '.join(unknown)}.",
                f"Its sealed folders are: {', '.join(modes) or 'none'}. Give others as `mounts`.",
            )
        self._folder = Path(tempfile.mkdtemp(prefix="run-", dir=home)) if modes else home
        for number, (path, mode) in enumerate(modes.items()):
            (place := self._folder / f"host-{number}").mkdir()
            if mode == "write":  # never the manifest's `from`, which holds real runs' outputs
                place = mounts.get(path, place)
                self.recipients[path] = [self._key.recipient]
            elif path not in given:
                if path not in self.mounts or not self.mounts[path].is_dir():
                    remedy = f"Give its plain files, with inputs={{{path!r}: FOLDER}}."
                    raise BadInput(f"The sealed folder {path} has no input.", remedy)
                given[path] = self.mounts[path]
            if path in given:
                plain = _as_folder(given[path], root, self._folder / f"input-{number}")
                place.mkdir(parents=True, exist_ok=True)
                seal(plain, file := place / "input.age", self._key)
                self.inputs[path] = Candidate(file, self._key).accept(None)
            self.mounts[path] = place

    def open(self, result: Result, broker: BrokerIdentity) -> SimulatedResult:
        """Unseal each output that the run's receipt vouches for, as `enclave unseal` would."""
        fields, report = asdict(result), result.report
        outputs: dict[str, Path] = {}
        left_out: list[str] = []
        if result.receipt and report.job:
            origin = Origin.of(report.job, result.receipt, broker)
            for number, (path, file) in enumerate(report.sealed_outputs.items()):
                outputs[path] = self._folder / f"output-{number}"
                left_out += unseal(Path(file), outputs[path], self._key, origin.at(path)).left_out
        if self._console == "sealed" and (first := outputs.get(next(iter(self.recipients)))):
            for name in ("stdout", "stderr"):
                if (stream := first / CONSOLE.decode() / name).is_file():
                    fields[name] += stream.read_bytes()
        return SimulatedResult(**fields, outputs=outputs, left_out=tuple(left_out))


def _as_folder(plain: Plain, root: Path, spare: Path) -> Path:
    if not isinstance(plain, Mapping):
        return root / plain
    spare.mkdir()
    for name, content in plain.items():
        file = Path(os.path.normpath(spare / name))
        if spare not in file.parents:
            raise BadInput(f"The input {name!r} is not in its folder.", "Give a relative path.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    return spare
