"""How a staged bundle is started. Every backend runs the same guest in the same jail."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from attest.errors import BadInput
from enclave.bundle.stage import StagedBundle
from enclave.jail.spec import Mount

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


def _sim(bundle: StagedBundle) -> Launch:
    from enclave.backends.sim import launch

    return launch(bundle)


BACKENDS: dict[str, Callable[[StagedBundle], Launch]] = {"sim": _sim}


def plan_launch(bundle: StagedBundle, backend: str | None) -> Launch:
    name = backend or "sim"
    if name not in BACKENDS:
        raise BadInput(f"There is no backend {name!r}.", f"Choose from: {', '.join(BACKENDS)}.")
    return BACKENDS[name](bundle)
