"""What a backend does: package a bundle, measure it, check the machine, and plan a launch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from enclave.base.checks import Check
from enclave.bundle import index
from enclave.bundle.stage import StagedBundle
from enclave.config import BundleConfig
from enclave.jail.spec import Enclaves, Mount

if TYPE_CHECKING:
    from enclave.bundle.layers import Layer
    from enclave.manifest import Manifest

Roots = Mapping[str, str | None]  # the name of the pack that holds each folder's modules


class Enclave(msgspec.Struct, frozen=True, kw_only=True):
    """The identity of an SGX enclave, as its quotes state it."""

    mrenclave: str
    mrsigner: str
    product: int
    svn: int


class Measurement(msgspec.Struct, frozen=True):
    """What a broker must allow. One bundle has one measurement, whichever backend runs it."""

    value: str
    enclave: Enclave | None = None
    signing_request: bytes = b""  # from a build: the bytes that an external key would sign


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """The program that the jail starts for one run, and the files that it needs."""

    backend: str
    simulated: bool  # whether the runner, not a CPU, signs the quote
    protection: str  # in plain words, for the report
    measurement: str
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    mounts: Sequence[Mount]
    tee: str = "sgx"  # the kind of evidence, by which the runner chooses its source of quotes
    enclave: Enclave | None = None
    enclaves: Enclaves | None = None  # set if each process is an enclave
    host_folders: str = ""  # the jail's folder below which the host's are mounted
    library_os: bool = False  # stderr then arrives by TCP, and descriptor 2 is the library OS's
    services: Sequence[str] = ()  # that this backend needs, named as in `services.SERVICES`
    advisers: Sequence[str] = ()  # more, for a runner that was asked to advise
    boot: Mapping[str, str] = {}  # what a VM's image should measure, by a grant's keys


class Signing(msgspec.Struct, frozen=True):
    """The files that say who signs a bundle. With none, a throwaway key does."""

    key: Path | None = None
    signature: Path | None = None  # made elsewhere, by the holder of `public_key`
    public_key: Path | None = None
    default_key: Path | None = None  # used if none of those is given, and created if missing


class Packager:
    """A backend's part in one build. This base class adds nothing to the bundle."""

    progress = ""  # shown while `fill` runs
    components: Sequence[dict[str, object]] = ()  # for the CycloneDX bill of materials

    def configure(self, config: BundleConfig) -> BundleConfig:
        """Return the configuration that the bundle stores."""
        return config

    def fill(
        self, layer: "Layer", below: Sequence["Layer"], config: BundleConfig, roots: Roots
    ) -> Measurement | None:
        """Add the backend's files to `layer`. Return None if the index's digest measures them."""
        return None

    def for_room(self, config: BundleConfig) -> "Packager":
        """Return the packager of the clean room that has this configuration."""
        return self


class Backend(ABC):
    """One way to run the guest in the jail. The defaults suit a backend that runs plain bundles.

    Every run imports its backend's module, so import what only a build needs inside the methods.
    """

    hardware = False  # whether a processor signs its evidence, so that it needs a hardware broker
    slow = False  # whether measuring or planning can block, and so belongs on a thread
    in_vm = False  # whether the jail that it plans is made by the runner inside a VM
    measurement_name = "measurement"
    signing_request_bytes = 0  # zero if its bundles are not signed

    def __init__(self, name: str) -> None:
        self.name = name

    def packager(self, manifest: "Manifest", signing: Signing) -> Packager:
        """Prepare to package one bundle, or raise if this machine cannot."""
        return Packager()

    def measure(
        self, config: BundleConfig, entries: Iterable[index.Entry], files: Mapping[str, bytes]
    ) -> Measurement:
        """Derive the measurement of a bundle or a room from its hashed entries and launch files."""
        return Measurement(index.measure(index.encode_index(entries)))

    def measure_staged(self, bundle: StagedBundle) -> Measurement:
        """Return what `measure` would, quickly enough for every run. Override both or neither."""
        return Measurement(bundle.digest)

    def describe(self, config: BundleConfig, measured: Measurement | None) -> dict[str, list[str]]:
        """Return the lines, by heading, that `enclave inspect` adds for a bundle it packaged."""
        return {}

    def checks(self) -> dict[str, list[Check]]:
        """Return what `enclave doctor` shows of this machine, by heading."""
        return {}

    def require(self, *, simulated_broker: bool) -> None:  # noqa: B027 (most need nothing)
        """Raise if no run could start on this machine with such a broker."""

    @abstractmethod
    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        """Plan one run, without starting it."""
