"""The two Gramine backends. They package and measure alike, and differ in how they launch."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from attest.errors import BadInput, Problem, Unavailable
from enclave.backends.gramine import places
from enclave.backends.gramine.checks import AESM_SOCKET, DEVICE, require_sgx, sgx_checks
from enclave.backends.gramine.derive import derive_enclave, staged_enclave
from enclave.backends.gramine.installation import INSTALL_REMEDY, find_gramine, gramine_of
from enclave.backends.gramine.sizing import HANDSHAKE_THREADS, RESTING_ENCLAVES, size_enclaves
from enclave.backends.seam import Backend, Launch, Measurement, Packager, Signing
from enclave.base.checks import Check
from enclave.bundle.index import Entry
from enclave.bundle.stage import StagedBundle
from enclave.config import BundleConfig, Sgx
from enclave.jail.defaults import default_memory
from enclave.jail.spec import Enclaves, Mount

if TYPE_CHECKING:
    from enclave.manifest import Manifest

_ENDING_SECONDS = 1.0  # more than in a rehearsal, so that a busy host does not end a run that fits


class GramineDirect(Backend):
    """Gramine's library OS with no hardware protection: a rehearsal of `gramine-sgx`."""

    slow = True  # deriving MRENCLAVE takes a second
    measurement_name = "MRENCLAVE"
    signing_request_bytes = 256
    _pal, _manifest = "direct", f"{places.APPLICATION}.manifest"

    def packager(self, manifest: "Manifest", signing: Signing) -> Packager:
        from enclave.backends.gramine import packaging, sigstruct

        return packaging.GraminePackager(manifest.sgx, sigstruct.choose_signer(signing))

    def measure(
        self, config: BundleConfig, entries: Iterable[Entry], files: Mapping[str, bytes]
    ) -> Measurement:
        enclave = derive_enclave(config, entries, files, find_gramine())
        return Measurement(enclave.mrenclave, enclave)

    def measure_staged(self, bundle: StagedBundle) -> Measurement:
        enclave, _ = staged_enclave(bundle)
        return Measurement(enclave.mrenclave, enclave)

    def describe(self, config: BundleConfig, measured: Measurement | None) -> dict[str, list[str]]:
        gramine = gramine_of(config)
        sgx, sizing = gramine.sgx, size_enclaves(config, gramine.sgx)
        growth = ", growing on demand (EDMM)" if sgx.edmm else ""
        enclave = measured.enclave if measured else None
        return {
            "Enclave": [
                "the measurement is its MRENCLAVE; debugging is off",
                f"{sizing.size >> 20} MiB and {sizing.threads} threads{growth}",
                f"one for each process, and at most {sizing.most} at once",
                f"MRSIGNER {enclave.mrsigner if enclave else 'unknown'}",
                f"product {sgx.product}, security version {sgx.svn}",
            ],
            "Gramine": [f"{gramine.version}, build {gramine.build}"],
        }

    def checks(self) -> dict[str, list[Check]]:
        from enclave.backends.gramine.trial import trial

        try:
            gramine = find_gramine()
            found = Check("Gramine", True, f"version {gramine.version}, build {gramine.build}")
            checks = [found, trial(gramine)]
        except Problem as problem:
            checks = [Check("Gramine", False, problem.cause, problem.remedy)]
        return {"Gramine, for gramine-direct and gramine-sgx": checks}

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        """Start what the `gramine-direct` and `gramine-sgx` scripts would."""
        sgx = gramine_of(bundle.config).sgx
        enclave, gramine = staged_enclave(bundle)
        if not (loader := Path(gramine.folder, self._pal, "loader")).exists():
            cause = f"This Gramine has no {self.name}: {loader} is missing."
            raise Unavailable(cause, INSTALL_REMEDY)
        here = places.WORKING_FOLDER
        tools = f"{here}/{places.INSTALLATION}/{self._pal}"
        return Launch(
            backend=self.name,
            simulated=True,
            protection="SIMULATED: a library OS without hardware protection. The jail confines "
            "the agent; nothing protects it from the host",
            measurement=enclave.mrenclave,
            enclave=enclave,
            enclaves=self._enclaves(bundle.config, sgx),
            argv=[f"{tools}/loader", f"{tools}/libpal.so", "init", places.APPLICATION],
            env={},
            cwd=here,
            mounts=[
                Mount(Path(gramine.folder), f"{here}/{places.INSTALLATION}", trusted=True),
                _staged(bundle, "", f"{here}/{places.TREE}"),
                _staged(bundle, "", f"{here}/{places.MIRROR}"),
                _staged(bundle, places.MANIFEST_FILE, f"{here}/{self._manifest}"),
                Mount(Path(places.TOPOLOGY), places.TOPOLOGY, trusted=True),
            ],
            host_folders=f"{here}/{places.HOST_FOLDERS}",
            library_os=True,
        )

    def _enclaves(self, config: BundleConfig, sgx: Sgx) -> Enclaves:
        """gramine-direct ignores an enclave's size and slots, and its pipes need no handshake."""
        sizing = size_enclaves(config, sgx)
        return Enclaves(
            size=sizing.size,
            most=sizing.most,
            address_space=sizing.address_space,
            threads=None if sgx.edmm else sizing.threads - HANDSHAKE_THREADS,
        )


class GramineSgx(GramineDirect):
    """Gramine in SGX enclaves."""

    hardware = True
    _pal, _manifest = "sgx", f"{places.APPLICATION}.manifest.sgx"

    def checks(self) -> dict[str, list[Check]]:
        return {"SGX, for gramine-sgx": sgx_checks()}

    def require(self, *, simulated_broker: bool) -> None:
        """Raise unless this machine has SGX and the broker can verify real quotes."""
        require_sgx()
        if simulated_broker:
            raise BadInput(
                "gramine-sgx gives real quotes, which a simulated broker, such as that of --dev, "
                "cannot verify.",
                "Make a broker with `enclave broker init` and build with its identity.json, as in "
                "docs/how-to/run-on-sgx.md. Or rehearse with --backend gramine-direct.",
            )

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        """Plan a run in SGX enclaves, which also needs the signature, the device and AESM."""
        launch = super().launch(bundle, measured)
        libraries = _libraries_of(Path(staged_enclave(bundle)[1].folder, self._pal, "loader"))
        folders = sorted({os.path.dirname(each) for each in libraries})
        return msgspec.structs.replace(
            launch,
            simulated=False,
            protection="SGX: the jail confines the agent, and the processor protects it from the "
            "host",
            env={"LD_LIBRARY_PATH": ":".join(folders)},  # for the loader: it enters no enclave
            mounts=[
                *launch.mounts,
                _staged(bundle, places.SIGSTRUCT_FILE, places.SIGSTRUCT_FILE),
                *(Mount(Path(path), path, trusted=True) for path in libraries),
                Mount(Path(DEVICE), "/dev/sgx_enclave", device=True, trusted=True),
                Mount(Path(AESM_SOCKET), "/var/run/aesmd/aesm.socket", service=True),
            ],
        )

    def _enclaves(self, config: BundleConfig, sgx: Sgx) -> Enclaves:
        """What does not fit in the processor's own memory is paged out to the host's RAM."""
        sizing = size_enclaves(config, sgx)
        most = sizing.most
        if not config.limits.memory:
            most = min(most, max(RESTING_ENCLAVES, default_memory() // sizing.size))
        return Enclaves(
            size=sizing.size,
            most=most,
            ending_seconds=_ENDING_SECONDS,
            spare_threads=HANDSHAKE_THREADS * most,
        )


def _staged(bundle: StagedBundle, path: str, target: str) -> Mount:
    return Mount(Path(f"{bundle.root}{path}"), target, trusted=True)


def _libraries_of(loader: Path) -> list[str]:
    """The SGX loader is an ordinary program of the host, and the jail has nothing of the host."""
    listed = subprocess.run([loader], env={"LD_TRACE_LOADED_OBJECTS": "1"}, capture_output=True)
    text = os.fsdecode(listed.stdout)
    if absent := re.findall(r"(\S+) => not found", text):
        raise Unavailable(f"Gramine's SGX loader lacks {', '.join(absent)}.", INSTALL_REMEDY)
    return sorted({os.path.normpath(path) for path in re.findall(r"\s(/.*) \(0x", text)})
