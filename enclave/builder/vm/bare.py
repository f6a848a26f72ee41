"""The yardstick for a VM's start: the image's kernel and Python, with nothing else of ours."""

from collections.abc import Callable
from pathlib import Path

from enclave.backends.vm import qemu
from enclave.builder.vm.cache import cached, cached_inputs, cached_system
from enclave.builder.vm.tools import Tools

FIRST_LINE = b"python-is-up"


def bare_boot(
    machine: qemu.Machine, accelerator: qemu.Accelerator, step: Callable[[str], None]
) -> list[str]:
    """qemu's command for a boot whose Python writes FIRST_LINE to qemu's output, and then ends.

    It has no TPM, initrd, module or dm-verity: the kernel has NVMe and ext4 built in.
    """
    system = cached_system(cached_inputs(step), step)

    def fill(folder: Path) -> None:
        tools = Tools(system / "tools", folder, {"/root": system / "root"})
        tools.run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", "/root", "root", "200M")

    root = cached("bare", system.name, fill) / "root"
    line = "console=ttyS0 quiet panic=-1 no_timer_check root=/dev/nvme0n1 ro rootwait"
    # It waits, because the panic at its exit would drop what the serial port has yet to send.
    code = f"print('{FIRST_LINE.decode()}');__import__('time').sleep(1)"
    python = f"init=/usr/bin/python3 -- -I -c {code}"
    return [
        *qemu.plain(machine, accelerator),
        *("-drive", f"if=none,id=root,format=raw,readonly=on,file={qemu.escaped(root)}"),
        *("-device", "nvme,drive=root,serial=root", "-serial", "stdio"),
        *("-kernel", str(system / "linux"), "-append", f"{line} {python}"),
    ]
