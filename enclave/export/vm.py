"""The image for confidential VMs, in a folder with all that an auditor needs to rebuild it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from attest.base.files import read_limited
from attest.errors import BadInput
from attest.snp.launch import MAX_FIRMWARE_BYTES
from enclave.backends.vm.image import DESCRIPTION, SNP_UKI, Description, SnpLaunch, read_description
from enclave.builder.vm.assembly import RUNNER, assemble, our_sources, write_description
from enclave.builder.vm.cache import cached_system
from enclave.builder.vm.expected import snp_launch_digest
from enclave.builder.vm.inputs import REQUIREMENTS, SUMS, download, read_inputs

INPUTS = "inputs"
_PARTIAL = ".partial-"


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Where the packages come from, and the SEV-SNP machine to compute a launch digest for."""

    inputs: Path | None = None  # of an earlier export, in place of Debian's newest
    sources: Path | None = None  # apt's, in place of Debian's own mirrors
    backports_kernel: bool = False
    snp_firmware: Path | None = None
    snp_cpu: str = "EPYC-Genoa"
    snp_cpus: int = 1


def export_vm(folder: Path, options: Options, step: Callable[[str], None]) -> Description:
    """Write the image. An earlier export in `folder` is replaced only once this one is whole."""
    if options.snp_firmware:
        firmware = read_limited(options.snp_firmware, MAX_FIRMWARE_BYTES, "the firmware")
        snp_launch_digest(b"", firmware, options.snp_cpu, options.snp_cpus)  # to refuse it at once
    if options.inputs:
        (given := read_inputs(options.inputs)).check()
    _prepare(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as scratch:
        new = Path(scratch).absolute()
        (new / INPUTS).mkdir()
        if options.inputs:
            for name in (*given.debs, SUMS, REQUIREMENTS):
                shutil.copyfile(options.inputs / name, new / INPUTS / name)
        else:
            download(new / INPUTS, step, options.sources, options.backports_kernel)
        system = cached_system(read_inputs(new / INPUTS), step)
        step("Making the VM's image")
        assemble(system, our_sources(), new, module=RUNNER, console=False)
        description = read_description(new)
        if options.snp_firmware:
            description = _with_snp(description, (new / SNP_UKI).read_bytes(), firmware, options)
            write_description(new, description)
        shutil.rmtree(folder / INPUTS, ignore_errors=True)
        # The description goes first, to mark the folder as ours.
        for name in (DESCRIPTION, INPUTS, *description.files):
            os.replace(new / name, folder / name)
    return description


def _prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / DESCRIPTION).exists():
        read_description(folder)
    elif any(not name.startswith(_PARTIAL) for name in os.listdir(folder)):
        raise BadInput(
            f"{folder} is not empty, and holds no earlier export of a VM's image.",
            "Give a new folder.",
        )
    for abandoned in folder.glob(f"{_PARTIAL}*/"):
        shutil.rmtree(abandoned)


def _with_snp(plain: Description, uki: bytes, firmware: bytes, options: Options) -> Description:
    cpu, cpus = options.snp_cpu, options.snp_cpus
    digest = snp_launch_digest(uki, firmware, cpu, cpus)
    return replace(
        plain,
        expected=plain.expected | {"snp": {"launch_digest": digest.hex()}},
        snp=SnpLaunch(firmware=hashlib.sha256(firmware).hexdigest(), cpu=cpu, cpus=cpus),
    )
