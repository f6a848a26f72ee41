"""A whole bundle that commit cdc18d9 builds runs with today's broker and runner."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from attest.base.net.connect_to import ConnectTo
from attest.broker import open_broker, serve
from sim.model_api import ModelApi
from tests.support import REPOSITORY

pytestmark = pytest.mark.slow

COMMIT = "cdc18d98a1cde2fd91d85ab43b6966cacf73b65e"
HOST = "api.example.com"
IN_A_CLEAN_ROOM = """
import enclave_agent
Path("/out/room.txt").write_text(enclave_agent.run_code("print(6 * 7)").stdout)
"""


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    git = ["git", "-C", REPOSITORY]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", COMMIT]).returncode:
        pytest.skip(f"this clone lacks commit {COMMIT[:7]}")
    folder = tmp_path_factory.mktemp("cdc18d9")
    archive = subprocess.check_output([*git, "archive", COMMIT, "attest", "enclave", "sim"])
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def build_with(source, site, *options):
    """`-m` finds the packages in the working folder first, so the old code does the build."""
    words = [site.folder / "project", "-o", site.folder / "old.bundle", *options]
    words += ["--broker", site.broker / "identity.json"]
    env = {"ENCLAVE_HOME": str(site.folder / "owner"), "ENCLAVE_CACHE": str(source / "cache")}
    command = [sys.executable, "-m", "enclave", "build", *words]
    subprocess.run(command, cwd=source, env=os.environ | env, check=True)
    member = "root/enclave/guest/enclave/guest/main.py"
    guest = subprocess.check_output(["tar", "xOf", site.folder / "old.bundle", member])
    assert guest == (source / "enclave/guest/main.py").read_bytes()


@pytest.mark.parametrize(
    "backend", ["sim", pytest.param("gramine-direct", marks=pytest.mark.gramine)]
)
async def test_an_old_bundle_runs_and_its_lock_is_obeyed(old_source, site, backend):
    project = site.folder / "project"
    for name, more in {"agent.py": IN_A_CLEAN_ROOM, "enclave.toml": "[exec]\n"}.items():
        (project / name).write_text((project / name).read_text() + more)

    def build_and_run(url):
        build_with(old_source, site, *([] if backend == "sim" else ["--gramine"]))
        site.json("broker allow old.bundle --only --widen --waive console")
        job = site.json("broker job create released --input /data=input.age --output /out")["id"]
        words = f"--job {job} --backend {backend} --mount /data=input.age --mount /out=out"
        done = site.command(f"run old.bundle --broker {url} {words} --receipt new.json", "host")
        assert done.returncode == 0, done.stderr
        site.json(f"unseal out --job {job} -o opened")

    async with ModelApi("sk-old-model", HOST) as model, open_broker(site.broker) as broker:
        (project / "ca.pem").write_text(model.ca_pem)
        route = ConnectTo.parse(f"{HOST}:443:127.0.0.1:{model.port}")
        async with serve(broker, ("127.0.0.1", 0), connect_to=[route]) as server:
            await asyncio.to_thread(build_and_run, server.url)

    assert json.loads((site.folder / "opened/seen.json").read_text()) == {
        "args": ["from-manifest"],
        "password": "second-password",
        "signing-key": "old-signing",
        "answer": "[stand-in, not a model] You said: Is it covered?",
    }
    assert (site.folder / "opened/room.txt").read_text() == "42\n"
    trusting = "--broker owner/broker/identity.json --root owner/broker/simulated-root.pem"
    assert site.json(f"verify receipt new.json {trusting} --bundle old.bundle")["ok"]

    if backend == "sim":  # its guest can name SGX alone, so no VM is even booted
        mounts = "--mount /data=input.age --mount /out=unused"
        done = site.command(f"run old.bundle --broker {server.url} --backend vm {mounts}", "host")
        assert (done.returncode, "could not attest from a VM" in done.stderr) == (125, True)

    locked = tomllib.loads((project / "enclave.lock").read_text())["packages"]
    site.json("build project -o new.bundle --broker owner/broker/identity.json")
    assert tomllib.loads((project / "enclave.lock").read_text())["packages"] == locked
