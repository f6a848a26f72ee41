"""Runs the examples in manifests/ as they are, from the packages that the Makefile fetched."""

import asyncio
import shutil
import warnings

import pytest
import tomli_w

from enclave.testing import BuildWarning
from sim.model_api import ModelApi
from tests.support import REPOSITORY

PACKAGES = REPOSITORY / ".cache" / "gallery"
KEY = "sk-gallery-5be1c0de77a4"


@pytest.fixture(params=["sim", pytest.param("gramine-direct", marks=pytest.mark.gramine)])
def backend(request):
    return request.param


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Copies an example, without what an earlier run of it left."""
    if not (PACKAGES / ".ready").exists():
        pytest.fail("The examples' packages are missing. Run `make test-gallery`.")

    def clone(name):
        wheels = PACKAGES / ("crewai" if name == "crewai" else "gallery")
        settings = tmp_path / "uv.toml"
        settings.write_text(tomli_w.dumps({"no-index": True, "find-links": [str(wheels)]}))
        monkeypatch.setenv("UV_CONFIG_FILE", str(settings))
        left = shutil.ignore_patterns("out", "enclave.lock", "uv.lock", "node_modules", ".venv")
        folder = shutil.copytree(REPOSITORY / "manifests" / name, tmp_path / name, ignore=left)
        shutil.copy(REPOSITORY / ".gitignore", tmp_path)  # which applies in a real clone
        (tmp_path / ".git").mkdir()
        for package in folder.glob("*/package.json"):
            shutil.copytree(PACKAGES / "node_modules", package.with_name("node_modules"))
        return folder

    return clone


@pytest.fixture
async def api(tmp_path, monkeypatch):
    """The stand-in, which the relay trusts. No manifest has to name it."""
    async with ModelApi(KEY) as api:
        (tmp_path / "stand-in.pem").write_text(api.ca_pem)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "stand-in.pem"))
        yield api


@pytest.fixture
def run(enclave_sim, api, backend):
    """Runs an agent that must succeed, and be refused only the calls in `refused`."""

    async def run(folder, refused=(), **options):
        route = f"api.openai.com:443:127.0.0.1:{api.port}"
        options |= {"backend": backend, "secrets": {"model-key": KEY}, "connect_to": [route]}
        with warnings.catch_warnings(action="error", category=BuildWarning):
            result = await asyncio.to_thread(enclave_sim.run, folder / "enclave.toml", **options)
        report = result.report
        assert result.exit_code == 0, (result.stderr + result.stdout + report.to_json()).decode()
        assert (report.secrets_relayed, report.secrets_released) == (("model-key",), ())
        assert [each.path or each.host for each in report.denials] == [*refused], report.denials
        assert b"Under Gramine" not in result.stderr, result.stderr.decode()
        return result

    return run
