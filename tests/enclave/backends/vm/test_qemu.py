import base64
import json
from pathlib import Path

import pytest

from attest.errors import Unavailable
from enclave.backends.vm import qemu
from enclave.backends.vm.image import Description, Image

IMAGE = Image(Path("/a,b"), Description(format=1, root_hash="0" * 64, files={}, expected={}))
MACHINE, FIRMWARE, BUNDLE = qemu.Machine(carrier=0), Path("/ovmf.fd"), bytes(range(32))
SNP = qemu.snp(IMAGE, MACHINE, FIRMWARE, cpu="EPYC-Milan", host_data=BUNDLE)
TDX = qemu.tdx(IMAGE, MACHINE, FIRMWARE)
SIMULATED = qemu.simulated(IMAGE, MACHINE, tpm=1, accelerator="tcg")


def values(command, option):
    return [command[at + 1] for at, word in enumerate(command) if word == option]


@pytest.mark.parametrize("command", [SNP, TDX, SIMULATED])
def test_the_carrier_is_the_only_way_out(command):
    assert "-nodefaults" in command
    assert values(command, "-nic") == ["none"]
    assert not {"-netdev", "-serial", "-monitor", "-qmp", "-virtfs"} & {*command}
    assert all("readonly=on" in drive for drive in values(command, "-drive"))
    assert values(command, "-drive")[-1].endswith("file=/a,,b/disk.raw")


def test_the_snp_launch_is_the_one_whose_digest_is_computed():
    guest = json.loads(*values(SNP, "-object"))
    assert guest["kernel-hashes"] is True
    assert base64.b64decode(guest["host-data"]) == BUNDLE
    assert not guest["policy"] & (1 << 19 | 1 << 18)  # debugging, and a migration agent
    assert values(SNP, "-kernel") == ["/a,b/boot-snp.efi"]
    assert not {"-initrd", "-append"} & {*SNP}


def test_a_missing_qemu_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="needs qemu-system-x86_64") as refusal:
        qemu.require()
    assert "qemu-system-x86 ovmf" in refusal.value.remedy
