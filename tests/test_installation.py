"""The package works when installed away from the checkout, with and without its extra."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.slow


def uv(*words):
    # Installing is set-up: it takes the locked versions from uv's cache, or else from the index.
    env = {name: value for name, value in os.environ.items() if name != "UV_CONFIG_FILE"}
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *words], env=env, check=True)


def wheel(folder):
    uv(
        "build",
        "--wheel",
        "--no-build-isolation",
        "--python",
        sys.executable,
        "-o",
        folder,
        REPOSITORY,
    )
    [path] = folder.glob("*.whl")
    return f"enclave-runner[tpm] @ file://{path}"


def git_url(_folder):
    return f"enclave-runner @ git+file://{REPOSITORY}"


@pytest.mark.parametrize(("source", "tpm"), [(wheel, True), (git_url, False)])
def test_init_and_run_work_from_an_installed_copy(tmp_path, source, tpm):
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    pins = REPOSITORY / "requirements" / "dev.txt"
    uv("pip", "install", "--python", tmp_path / "venv", "-c", pins, source(tmp_path))
    done = subprocess.run(
        "enclave init a && enclave run a/enclave.toml --dev -v --receipt receipt.json"
        " && enclave verify receipt receipt.json --dev --html page.html",
        shell=True,
        cwd=tmp_path,
        env=os.environ
        | {"PATH": f"{tmp_path}/venv/bin:{os.defpath}", "ENCLAVE_HOME": f"{tmp_path}/home"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Hello from inside the enclave." in done.stdout
    assert "Verified as a simulation" in (tmp_path / "page.html").read_text()  # needs templates
    assert tomllib.loads((tmp_path / "a/enclave.toml").read_text())["attestation"]["tpm"] is tpm
    assert ("TPM quote" in done.stderr) is tpm
    assert ("enclave-runner[tpm]" in done.stdout) is not tpm
