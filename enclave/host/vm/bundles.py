"""Which bundles can run in a VM."""

from attest.errors import BadInput
from enclave.bundle.stage import StagedBundle
from enclave.contract import layout

_NAMES_ITS_TEE = f"{layout.GUEST_FOLDER}/enclave/guest/tee.py"


def require_vm_guest(bundle: StagedBundle) -> None:
    """A bundle carries its own guest, and an older one would tell the broker that it is on SGX."""
    if not bundle.holds(_NAMES_ITS_TEE):
        raise BadInput(
            f"This bundle of {bundle.config.agent.name} was built by a release that could not "
            "attest from a VM.",
            "Build it again with this release and allow the new measurement, or run it on the "
            "backend that it was built for.",
        )
