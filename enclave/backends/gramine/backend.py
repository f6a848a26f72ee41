"""The two Gramine backends. They package and measure alike, and differ in how they launch."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from enclave.backends.gramine import checks, launch
from enclave.backends.gramine.installation import find_gramine, gramine_of
from enclave.backends.gramine.sizing import size_enclaves
from enclave.backends.gramine.staged import staged_enclave
from enclave.backends.seam import Backend, Launch, Measurement, Packager, Signing
from enclave.base.checks import Check
from enclave.bundle.index import Entry
from enclave.bundle.stage import StagedBundle
from enclave.config import BundleConfig

if TYPE_CHECKING:
    from enclave.manifest import Manifest


class GramineDirect(Backend):
    """Gramine's library OS with no hardware protection: a rehearsal of `gramine-sgx`."""

    slow = True  # deriving MRENCLAVE takes a second
    measurement_name = "MRENCLAVE"
    signing_request_bytes = 256

    def packager(self, manifest: "Manifest", signing: Signing) -> Packager:
        from enclave.backends.gramine import packaging, sigstruct

        return packaging.GraminePackager(manifest.sgx, sigstruct.choose_signer(signing))

    def measure(
        self, config: BundleConfig, entries: Iterable[Entry], files: Mapping[str, bytes]
    ) -> Measurement:
        from enclave.backends.gramine.derive import derive_enclave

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
        return {"Gramine, for gramine-direct and gramine-sgx": [checks.gramine_check()]}

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        return launch.launch_direct(bundle)


class GramineSgx(GramineDirect):
    """Gramine in SGX enclaves."""

    hardware = True

    def checks(self) -> dict[str, list[Check]]:
        return {"SGX, for gramine-sgx": checks.sgx_checks()}

    def require(self, *, simulated_broker: bool) -> None:
        launch.require_hardware(simulated_broker=simulated_broker)

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        return launch.launch_sgx(bundle)
