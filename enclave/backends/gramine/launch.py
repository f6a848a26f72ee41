"""The bundle's Python under Gramine, in the jail: with SGX, or with the library OS alone."""

import os
import re
import subprocess
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.backends.gramine import places
from enclave.backends.gramine.checks import AESM_SOCKET, DEVICE, require_sgx
from enclave.backends.gramine.installation import INSTALL_REMEDY, gramine_of
from enclave.backends.gramine.sizing import HANDSHAKE_THREADS, RESTING_ENCLAVES, size_enclaves
from enclave.backends.gramine.staged import staged_enclave
from enclave.backends.seam import Launch
from enclave.bundle.stage import StagedBundle
from enclave.config import BundleConfig, Sgx
from enclave.jail.defaults import default_memory
from enclave.jail.spec import Enclaves, Mount

_TOPOLOGY = "/sys/devices/system"  # Gramine reads the processors' layout as it starts
_ENDING_SECONDS = 1.0  # more than in a rehearsal, so that a busy host does not end a run that fits


def launch_direct(bundle: StagedBundle) -> Launch:
    """Plan a run under the library OS alone."""
    return _launch(bundle, "direct", ".manifest")[0]


def launch_sgx(bundle: StagedBundle) -> Launch:
    """Plan a run in SGX enclaves, which also needs the signature, the device and AESM."""
    launch, loader = _launch(bundle, "sgx", ".manifest.sgx")
    libraries = _libraries_of(loader)
    return msgspec.structs.replace(
        launch,
        simulated=False,
        protection="SGX: the jail confines the agent, and the processor protects it from the host",
        # For the loader alone: no variable of the host enters the enclave.
        env={"LD_LIBRARY_PATH": ":".join(sorted({os.path.dirname(each) for each in libraries}))},
        mounts=[
            *launch.mounts,
            _staged(bundle, places.SIGSTRUCT_FILE, places.SIGSTRUCT_FILE),
            *(Mount(Path(path), path, trusted=True) for path in libraries),
            Mount(Path(DEVICE), "/dev/sgx_enclave", device=True, trusted=True),
            Mount(Path(AESM_SOCKET), "/var/run/aesmd/aesm.socket", service=True),
        ],
    )


def require_hardware(*, simulated_broker: bool) -> None:
    """Raise unless this machine has SGX and the broker can verify real quotes."""
    require_sgx()
    if simulated_broker:
        raise BadInput(
            "gramine-sgx gives real quotes, which a simulated broker, such as that of --dev, "
            "cannot verify.",
            "Make a broker with `enclave broker init` and build with its identity.json, as in "
            "docs/how-to/run-on-sgx.md. Or rehearse with --backend gramine-direct.",
        )


def _launch(bundle: StagedBundle, pal: str, manifest_suffix: str) -> tuple[Launch, Path]:
    """What the `gramine-direct` and `gramine-sgx` scripts would start, and the loader's file."""
    sgx = gramine_of(bundle.config).sgx
    enclave, gramine = staged_enclave(bundle)
    loader = Path(gramine.folder, pal, "loader")
    if not loader.exists():
        raise Unavailable(
            f"This Gramine has no gramine-{pal}: {loader} is missing.", INSTALL_REMEDY
        )
    enclaves = _real_enclaves if pal == "sgx" else _rehearsed_enclaves
    here = places.WORKING_FOLDER
    tools = f"{here}/{places.INSTALLATION}/{pal}"
    launch = Launch(
        backend=f"gramine-{pal}",
        simulated=True,
        protection="SIMULATED: a library OS without hardware protection. The jail confines the "
        "agent; nothing protects it from the host",
        measurement=enclave.mrenclave,
        enclave=enclave,
        enclaves=enclaves(bundle.config, sgx),
        argv=[f"{tools}/loader", f"{tools}/libpal.so", "init", places.APPLICATION],
        env={},
        cwd=here,
        mounts=[
            Mount(Path(gramine.folder), f"{here}/{places.INSTALLATION}", trusted=True),
            _staged(bundle, "", f"{here}/{places.TREE}"),
            _staged(bundle, "", f"{here}/{places.MIRROR}"),
            _staged(bundle, places.MANIFEST_FILE, f"{here}/{places.APPLICATION}{manifest_suffix}"),
            Mount(Path(_TOPOLOGY), _TOPOLOGY, trusted=True),
        ],
        host_folders=f"{here}/{places.HOST_FOLDERS}",
        library_os=True,
    )
    return launch, loader


def _real_enclaves(config: BundleConfig, sgx: Sgx) -> Enclaves:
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


def _rehearsed_enclaves(config: BundleConfig, sgx: Sgx) -> Enclaves:
    """gramine-direct ignores an enclave's size and slots, and its pipes need no handshake."""
    sizing = size_enclaves(config, sgx)
    return Enclaves(
        size=sizing.size,
        most=sizing.most,
        address_space=sizing.address_space,
        threads=None if sgx.edmm else sizing.threads - HANDSHAKE_THREADS,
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
