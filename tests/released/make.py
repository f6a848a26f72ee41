"""Writes the fixtures with commit cdc18d9's own code. README.md says how to run it."""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from enclave.bundle.layers import Layer, write_archive
from sim.model_api import ModelApi

HERE = Path(__file__).resolve().parent
HOST = "api.example.com"
SECRETS = {"password": "second-password", "signing-key": "old-signing", "model-key": "sk-old-model"}
SMALL_BUNDLE = ("/app/agent.py", "/enclave/config.json", "/enclave/contents.json")

# cdc18d9's command line, with lifetimes so long that nothing expires before 2099.
COMMAND = """
import datetime, sys
import attest.broker.admin.jobs, attest.broker.folder, attest.certificates, sim.sgx.vendor
from enclave.cli.main import main

long = datetime.timedelta(days=80 * 365)
attest.certificates._TEN_YEARS = attest.broker.folder._CA_LIFETIME = long
attest.broker.admin.jobs.MAX_LIFETIME = long.total_seconds()
sim.sgx.vendor.Vendor.collateral.__kwdefaults__["lifetime"] = long
sys.exit(main())
"""


def command(words):
    return [sys.executable, "-c", COMMAND, *words.split()]


def enclave(words, home="owner", stdin=""):
    env = os.environ | {"ENCLAVE_HOME": str(Path(home).resolve())}
    done = subprocess.run(
        command(words), env=env, input=stdin, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.strip()


def set_up():
    """A broker with three secrets, a bundle that it allows, and a sealed input."""
    enclave("broker init --simulated")
    enclave("broker secret set released/password", stdin="first-password")
    for name, value in SECRETS.items():
        enclave(f"broker secret set released/{name}", stdin=value)
    enclave("build project -o whole.bundle --broker owner/broker/identity.json")
    enclave("broker allow whole.bundle --require-job --audience billing")
    Path("policy.toml").write_text(f"# The owner's comment.\n{enclave('broker policy show')}\n")
    enclave("broker policy set policy.toml")
    enclave(f"broker revoke --measurement {'ab' * 32} --reason leaked")
    enclave("broker credential add auditor --read-only -o credential.json")
    Path("plain/empty").mkdir(parents=True)
    Path("plain/question.txt").write_text("Is it covered?")
    Path("plain/bücher.bin").write_bytes(bytes(range(256)))
    enclave("seal plain -o input.age")


def run_one_job(model_port):
    """Enrol a host, run one job on it, and leave another job open."""
    job = "broker job create released --input /data=input.age --output /out --expires 2099-01-01"
    jobs = {state: enclave(f"{job} -- {state}-job") for state in ("closed", "open")}
    serve = "broker serve --dir owner/broker --listen 127.0.0.1:0"
    serve += f" --connect-to {HOST}:443:127.0.0.1:{model_port}"
    with subprocess.Popen(command(serve), stdout=subprocess.PIPE, text=True) as broker:
        try:
            url = broker.stdout.readline().split()[-1]
            enclave("broker join-token -o token.json")
            enclave(f"enrol --broker {url} --token token.json --name old-host", "host")
            mounts = "--mount /data=input.age --mount /out=out --receipt receipt.json"
            enclave(f"run whole.bundle --broker {url} --job {jobs['closed']} {mounts}", "host")
        finally:
            broker.terminate()
    os.rename(f"out/{jobs['closed']}.out.age", "output.age")
    return jobs


def write_small_bundle():
    """The whole bundle less Python and the packages. Returns both bundles' measurements."""
    with (
        tarfile.open("whole.bundle") as whole,
        tempfile.TemporaryFile() as members,
        open("bundle.tar", "wb") as file,
    ):
        layer = Layer(members)
        for path in SMALL_BUNDLE:
            layer.add(path, whole.extractfile(f"root{path}").read())
        index = whole.extractfile("enclave-bundle.json").read()
        return {"whole": hashlib.sha256(index).hexdigest(), "small": write_archive([layer], file)}


def write_fixtures(data, model):
    shutil.copytree(HERE / "project", "project")
    Path("project/ca.pem").write_text(model.ca_pem)
    set_up()
    facts = {"jobs": run_one_job(model.port), "measurements": write_small_bundle()}
    enclave("broker audit --save-head audit-head.jwt --ocsf audit.jsonl")
    enclave("broker backup backup.db")
    data.mkdir()
    for folder in ("owner/broker", "owner/owner", "host/enrolments"):
        shutil.copytree(folder, data / folder)
    files = "audit-head.jwt audit.jsonl backup.db credential.json input.age output.age policy.toml"
    for name in f"{files} project/enclave.lock receipt.json bundle.tar".split():
        shutil.copy(name, data)
    (data / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


async def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        async with ModelApi(SECRETS["model-key"], HOST) as model:
            await asyncio.to_thread(write_fixtures, HERE / "data", model)


if __name__ == "__main__":
    asyncio.run(main())
