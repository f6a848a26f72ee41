"""What `enclave export vm` refuses before it builds anything. tests/vm builds and boots."""

import hashlib

import pytest

from attest.errors import BadInput
from enclave.backends.vm.image import read_description
from enclave.builder.vm.inputs import read_inputs
from enclave.cli.main import main
from tests.attest.snp.test_launch import ovmf

PIN = f"idna==3.7 \\\n    --hash=sha256:{'a' * 64} \\\n    --hash=sha256:{'b' * 64}\n"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # so that nothing can be downloaded
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path / "cache"))

    def export(*words):
        assert main(["export", "vm", "-o", "out", *words]) == 2
        return capsys.readouterr().err

    return export


@pytest.fixture
def inputs(tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    (folder / "libc6_1_amd64.deb").write_bytes(b"libc")
    (folder / "SHA256SUMS").write_text(
        f"{hashlib.sha256(b'libc').hexdigest()}  libc6_1_amd64.deb\n"
    )
    (folder / "requirements.txt").write_text(PIN)
    return folder


@pytest.mark.parametrize(
    ("firmware", "more", "said"),
    [
        (ovmf(hashes_address=0), (), "does not measure the kernel"),
        (bytes(4096), (), "not firmware for SEV-SNP"),
        (ovmf(), ("--snp-cpus", "0"), "vCPUs, not 0"),
    ],
    ids=["unmeasured", "other", "no-cpus"],
)
def test_an_unusable_snp_machine_is_refused_first(refusal, tmp_path, firmware, more, said):
    (tmp_path / "ovmf.fd").write_bytes(firmware)
    assert said in refusal("--snp-firmware", "ovmf.fd", *more)
    assert not (tmp_path / "out").exists()


def test_options_that_would_be_ignored_are_refused(refusal):
    assert "Give --snp-firmware" in refusal("--snp-cpus", "4")
    assert "already fixes every package" in refusal("--inputs", ".", "--backports-kernel")


@pytest.mark.parametrize(
    ("name", "said"), [("notes.txt", "is not empty"), ("image.json", "does not describe")]
)
def test_another_folder_is_left_alone(refusal, tmp_path, name, said):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    assert said in refusal()
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["{}"]


def test_a_changed_package_is_refused(refusal, inputs):
    (inputs / "libc6_1_amd64.deb").write_bytes(b"other")
    assert "is not the file that SHA256SUMS lists" in refusal("--inputs", "inputs")


def test_too_few_packages_are_refused_and_leave_nothing(refusal, inputs, tmp_path):
    assert "does not list one kernel" in refusal("--inputs", "inputs")
    assert not [*(tmp_path / "out").iterdir()]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("requirements.txt", "idna==3.7"),
        ("requirements.txt", "--index-url https://example.com/"),
        ("requirements.txt", f"idna @ https://example.com/a.whl --hash=sha256:{'a' * 64}"),
        ("SHA256SUMS", f"{'a' * 64}  ../elsewhere.deb"),
    ],
)
def test_the_lists_can_only_name_packages_by_hash(inputs, name, line):
    (inputs / name).write_text(line)
    with pytest.raises(BadInput, match="names no package by its hash"):
        read_inputs(inputs)


def test_lists_saved_on_windows_read_the_same(inputs):
    clean = read_inputs(inputs)
    for path in (inputs / "SHA256SUMS", inputs / "requirements.txt"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_inputs(inputs) == clean


def test_a_description_holds_only_digests(tmp_path):
    expected = '{"tdx": {"rtmr1": "\\"]\\n[[grant]]"}}'
    text = f'{{"format": 1, "root_hash": "{"0" * 64}", "files": {{}}, "expected": {expected}}}'
    (tmp_path / "image.json").write_text(text)
    with pytest.raises(BadInput, match=r"does not describe a VM image.*\$\.expected"):
        read_description(tmp_path)
