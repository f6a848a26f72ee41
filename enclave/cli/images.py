"""The options that name what a VM must have booted: `--vm` and `--boot`."""

import argparse
import re
from collections.abc import Collection
from pathlib import Path

from attest.errors import BadInput
from enclave.cli.subcommands import option, repeated

vm_option = option("--vm", "DIR", "the VM's image, from `enclave export vm`", type=Path)
boot_option = repeated(
    "--boot", "KEY=HEX", "a digest of what a VM boots, such as its paravisor", default=[]
)

SIMULATED_TEE = "azure-snp"  # what `--backend vm` plays
_PARAVISOR_KEYS = {"paravisor", "paravisor_id_key"}


def named_boot(
    arguments: argparse.Namespace, tee: str, *, simulated: bool, kept: Collection[str] = ()
) -> dict[str, list[str]]:
    """The digests that the options name. `--boot` outranks `--vm`, which sets no key in `kept`."""
    typed: dict[str, list[str]] = {}
    for word in arguments.boot:
        match = re.fullmatch(r"([\w-]+) ?= ?([0-9a-f]{64,96})", word.strip().lower())
        if not match:
            raise BadInput(f"--boot {word[:120]!r} is not KEY=HEX.", "Write it like paravisor=HEX.")
        typed.setdefault(match[1].replace("-", "_"), []).append(match[2])
    if arguments.vm is None:
        return typed
    digests = _expected_of(arguments.vm, tee)
    if simulated and tee == SIMULATED_TEE and _PARAVISOR_KEYS.isdisjoint(typed):
        digests |= _simulated_paravisor()
    return {key: [value] for key, value in digests.items() if key not in kept} | typed


def expected_boot(arguments: argparse.Namespace, tee: str, *, simulated: bool) -> dict[str, str]:
    """As `named_boot`, for the check of one VM."""
    named = named_boot(arguments, tee, simulated=simulated)
    if twice := [key for key, values in named.items() if len(set(values)) > 1]:
        raise BadInput(f"--boot gives {twice[0]} two values.", "A VM has one. Give that.")
    return {key: values[0] for key, values in named.items()}


def _expected_of(image: Path, tee: str) -> dict[str, str]:
    from enclave.backends.vm.image import read_description

    expected = read_description(image).expected
    if tee not in expected:
        remedy = f"It is for: {', '.join(expected)}."
        if tee == "snp":
            remedy = "Export it again with --snp-firmware FILE, on which that digest depends."
        raise BadInput(f"The image in {image} has no measurements for {tee}.", remedy)
    return expected[tee]


def _simulated_paravisor() -> dict[str, str]:
    """That of a simulated VM on a host like this machine, if this one has the firmware."""
    from enclave.backends.vm.qemu import FIRMWARE
    from enclave.host.vm.paravisor import paravisor_of

    return {"paravisor": paravisor_of(FIRMWARE)} if FIRMWARE.exists() else {}
