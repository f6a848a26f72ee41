"""The VM backends. Each plans the same jail, which the runner inside the VM then makes."""

import os
import shutil

from attest.errors import BadInput, Problem
from enclave.backends.seam import Backend, Launch, Measurement
from enclave.backends.sim import plain_launch
from enclave.base.checks import Check
from enclave.bundle.stage import StagedBundle

SIMULATED = "SIMULATED: a VM confines the agent; nothing protects it from the host"


class Vm(Backend):
    """Boots the image here, with this host in the part of the processor and Azure's paravisor."""

    in_vm = True
    tee = "azure-snp"
    protection = SIMULATED

    def require(self, *, simulated_broker: bool) -> None:
        """The runner inside plans with this class too, so qemu is looked for only at the boot."""
        if self.hardware and simulated_broker:
            raise BadInput(
                f"A simulated broker refuses the {self.name} backend's evidence, which is real.",
                "Rehearse with --backend vm, or build the bundle for a hardware broker.",
            )

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        if bundle.config.gramine:
            raise BadInput(
                "This bundle is packaged for Gramine, and its measurement is an SGX enclave's.",
                "Build it with `--backend vm`.",
            )
        return plain_launch(
            bundle,
            measured,
            backend=self.name,
            simulated=not self.hardware,
            protection=self.protection,
            tee=self.tee,
        )

    def checks(self) -> dict[str, list[Check]]:
        from enclave.backends.vm import qemu

        try:
            qemu.require()
            booter = Check("qemu", True, f"{shutil.which(qemu.PROGRAM)}, with {qemu.FIRMWARE}")
        except Problem as problem:
            booter = Check("qemu", False, problem.cause, problem.remedy)
        remedy = "VMs are emulated without it, which is slow. Join the group that owns /dev/kvm."
        kvm = _device("KVM", "/dev/kvm", remedy, "; the first run tries it, and may emulate")
        return {"Simulated VMs (--backend vm), which also need swtpm": [booter, kvm]}


class SnpVm(Vm):
    """UNTRIED: a guest of this machine's SEV-SNP processor."""

    hardware = True
    tee = "snp"
    protection = "AMD SEV-SNP protects the VM from the host, and the jail confines the agent"

    def checks(self) -> dict[str, list[Check]]:
        remedy = "It needs an EPYC host with SEV-SNP switched on, Linux 6.11 and qemu 9.1."
        device = _device("SEV's device", "/dev/sev", remedy)
        return {
            "SEV-SNP (--backend vm-snp)": [_switch("SEV-SNP", "amd", "sev_snp", remedy), device]
        }


class TdxVm(Vm):
    """UNTRIED: a guest of this machine's TDX processor."""

    hardware = True
    tee = "tdx"
    protection = "Intel TDX protects the VM from the host, and the jail confines the agent"

    def checks(self) -> dict[str, list[Check]]:
        remedy = "It needs a Xeon host with TDX switched on, Linux 6.16 and qemu 10.1."
        return {"TDX (--backend vm-tdx)": [_switch("TDX", "intel", "tdx", remedy)]}


def _device(name: str, path: str, remedy: str, note: str = "") -> Check:
    if os.access(path, os.R_OK | os.W_OK):
        return Check(name, True, f"{path} opens{note}")
    return Check(name, False, f"this user cannot open {path}", remedy)


def _switch(name: str, vendor: str, parameter: str, remedy: str) -> Check:
    try:
        with open(f"/sys/module/kvm_{vendor}/parameters/{parameter}", "rb") as file:
            if file.read(1) in (b"Y", b"1"):
                return Check(name, True, "KVM has it switched on")
    except OSError:
        pass
    return Check(name, False, "KVM does not offer it here", remedy)
