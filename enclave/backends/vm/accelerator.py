"""Finds out whether KVM works, by booting: in some nested VMs it opens, and then hangs a guest."""

import os
import select
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from attest.base.files import write_whole
from enclave.backends.vm import qemu
from enclave.backends.vm.image import KERNEL, Image
from enclave.base.home import cache_folder, make_private

PROBE_SECONDS = 15  # with KVM it takes one or two
KVM_DEVICE = "/dev/kvm"
_MAX_OUTPUT_BYTES = 2**20
# With no root, a kernel that has started all of its drivers says so and resets the machine.
_BOOTED = b"Unable to mount root fs"
_FAILED = (b"KVM internal error", b"KVM: entry failed")  # after these qemu waits for ever


def choose(image: Image) -> qemu.Accelerator:
    """KVM if it boots the image's kernel. The answer holds until a restart or another qemu."""
    if not os.access(KVM_DEVICE, os.R_OK | os.W_OK):
        return "tcg"
    record = make_private(cache_folder() / "vm") / "accelerator"
    installed = os.stat(shutil.which(qemu.PROGRAM) or qemu.PROGRAM).st_mtime_ns
    setting = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {installed}"
    with suppress(FileNotFoundError):
        then, _, answer = record.read_text().rpartition(" ")
        if then == setting:
            return "kvm" if answer == "kvm" else "tcg"
    chosen: qemu.Accelerator = "kvm" if boots(probe_command(image, "kvm")) else "tcg"
    write_whole(record, f"{setting} {chosen}".encode())
    return chosen


def probe_command(image: Image, accelerator: qemu.Accelerator) -> list[str]:
    """Boot the kernel alone, with its log on qemu's output."""
    return [
        *qemu.plain(qemu.Machine(memory_mib=256), accelerator),
        *("-serial", "stdio", "-kernel", str(image.folder / KERNEL)),
        *("-append", "console=ttyS0 quiet panic=-1 no_timer_check"),
    ]


def boots(command: Sequence[str], seconds: float = PROBE_SECONDS) -> bool:
    """Whether a probe's command gets to the end of the kernel's start in time."""
    deadline, output = time.monotonic() + seconds, b""
    with (
        subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],  # so that a hung qemu cannot outlive us
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as probe,
        ExitStack() as ending,
    ):
        ending.callback(probe.kill)
        assert probe.stdout  # noqa: S101
        while len(output) < _MAX_OUTPUT_BYTES and not any(s in output for s in (_BOOTED, *_FAILED)):
            ready = select.select([probe.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            if not (ready and (more := os.read(probe.stdout.fileno(), 65536))):
                break
            output += more
    return _BOOTED in output
