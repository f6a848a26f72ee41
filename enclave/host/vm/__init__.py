"""Evidence in a confidential VM, and what the VM's host contributes to it.

`hardware`, `tsm`, `azure` and `vtpm` run inside the VM, as root and outside the jail. `bundles`,
`certificates` and `paravisor` run on its host.
"""

from pathlib import Path

from attest.base.net.urls import parse_url
from enclave.host.vm.azure import METADATA_SERVICE, AzureVm
from enclave.host.vm.hardware import Hardware
from enclave.host.vm.tsm import SnpVm, TdxVm
from enclave.host.vm.vtpm import Vtpm

__all__ = ["Hardware", "open_hardware"]


def open_hardware(root: Path = Path("/")) -> Hardware:
    """This VM's source of evidence. It blocks, and raises a `Problem` if there is none.

    The choice rests on what the processor told the kernel, never on which driver works. A host
    can make a driver fail and offer a TPM of its own. The bundle would then be fixed in that TPM,
    and whoever escaped the jail could name any bundle to the real processor.
    """
    if (root / "sys/devices/platform/sev-guest").exists():
        return SnpVm(root)
    if "tdx_guest" in (root / "proc/cpuinfo").read_text().split():
        return TdxVm(root)
    # A paravisor hides both of those (Linux's Documentation/virt/hyperv/coco.rst).
    metadata = parse_url(METADATA_SERVICE, "The metadata service", schemes=("http",))
    return AzureVm(Vtpm.at(root / "dev/tpmrm0"), metadata)
