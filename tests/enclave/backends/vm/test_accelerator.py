import os
from pathlib import Path

import pytest

from enclave.backends.vm import accelerator, qemu
from enclave.backends.vm.image import Description, Image

IMAGE = Image(Path("/image"), Description(format=1, root_hash="0" * 64, files={}, expected={}))
BOOTS = "echo 'Kernel panic - not syncing: VFS: Unable to mount root fs'"


@pytest.mark.parametrize(
    ("script", "seconds"),
    [
        ("exec sleep 1000", 0.2),
        ("echo 'KVM internal error. Suberror: 1' >&2; exec sleep 1000", 1000),
        ("exec yes", 1000),
        ("exit 0", 1000),
        ("trap '' TERM; exec sleep 1000", 0.2),
    ],
)
def test_a_probe_that_does_not_boot_is_ended(script, seconds, tmp_path):
    assert not accelerator.boots(["sh", "-c", f"echo $$ >{tmp_path}/pid; {script}"], seconds)
    for pid in "".join(path.read_text() for path in tmp_path.iterdir()).split():
        assert not Path("/proc", pid).exists()


@pytest.mark.parametrize(("script", "chosen"), [(BOOTS, "kvm"), ("exit 1", "tcg")])
def test_the_probe_runs_once_for_each_qemu(script, chosen, tmp_path, monkeypatch):
    program = tmp_path / qemu.PROGRAM
    program.write_text(f"#!/bin/sh\necho >>{tmp_path}/runs; {script}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path))
    monkeypatch.setattr(accelerator, "KVM_DEVICE", str(program))
    assert [accelerator.choose(IMAGE), accelerator.choose(IMAGE)] == [chosen, chosen]
    assert (tmp_path / "runs").read_text() == "\n"
    os.utime(program, (0, 0))
    assert accelerator.choose(IMAGE) == chosen
    assert (tmp_path / "runs").read_text() == "\n\n"


def test_without_the_device_nothing_is_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "KVM_DEVICE", str(tmp_path / "absent"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert accelerator.choose(IMAGE) == "tcg"
