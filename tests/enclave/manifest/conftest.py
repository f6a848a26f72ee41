import pytest

from attest.base.certificates import Credential
from attest.errors import BadInput
from enclave.manifest import load_manifest


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes agents é"
    (folder / "data").mkdir(parents=True)
    for name in ("agent.py", "pinned.txt"):
        (folder / name).touch()
    (folder / "ca.pem").write_text(Credential.create("Test CA", ca=True).certificate_pem)
    return folder


@pytest.fixture
def load(folder):
    def load(content):
        data = content if isinstance(content, bytes) else content.encode()
        (folder / "enclave.toml").write_bytes(data)
        return load_manifest(folder)

    return load


@pytest.fixture
def faults(load, folder):
    """The error's lines, without the file's name, which the first must give."""

    def faults(content):
        with pytest.raises(BadInput) as caught:
            load(content)
        name = str(folder / "enclave.toml")
        assert str(caught.value).startswith(name)
        return [line.removeprefix(f"{name}: ") for line in str(caught.value).split("\n")]

    return faults
