"""How a staged bundle is started. Every backend runs the same guest in the same jail."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from attest.errors import BadInput
from enclave.backends.gramine.identity import Enclave
from enclave.bundle.stage import StagedBundle
from enclave.jail.spec import Enclaves, Mount

__all__ = ["BACKENDS", "Launch", "plan_launch"]


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    backend: str
    simulated: bool  # whether the runner, not a CPU, signs the SGX quote
    protection: str  # in plain words, for the report
    measurement: str
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    mounts: Sequence[Mount]
    enclave: Enclave | None = None  # of a bundle for Gramine
    enclaves: Enclaves | None = None  # if each process is one
    host_folders: str = ""  # the jail's folder below which the host's are mounted
    library_os: bool = False  # stderr then arrives by TCP, and descriptor 2 is Gramine's own


def _sim(bundle: StagedBundle) -> Launch:
    from enclave.backends.sim import launch

    return launch(bundle)


def _gramine_direct(bundle: StagedBundle) -> Launch:
    from enclave.backends.gramine.launch import launch_direct

    return launch_direct(bundle)


def _gramine_sgx(bundle: StagedBundle) -> Launch:
    from enclave.backends.gramine.launch import launch_sgx

    return launch_sgx(bundle)


BACKENDS: dict[str, Callable[[StagedBundle], Launch]] = {
    "sim": _sim,
    "gramine-direct": _gramine_direct,
    "gramine-sgx": _gramine_sgx,
}


def plan_launch(bundle: StagedBundle, backend: str | None) -> Launch:
    """No backend falls back on another. The first plan for a Gramine bundle takes a second."""
    name = backend or ("gramine-sgx" if bundle.config.gramine else "sim")
    if name not in BACKENDS:
        raise BadInput(f"There is no backend {name!r}.", f"Choose from: {', '.join(BACKENDS)}.")
    return BACKENDS[name](bundle)
