"""The images, as skopeo reads them and podman runs them."""

import hashlib
import json
import os
import shutil
import subprocess
import tarfile

import pytest

from enclave.export.images import BEYOND_THE_JAIL
from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.export.engine import USER
from tests.enclave.export.support import AWKWARD
from tests.support import enclave
from tests.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BROKER = "https://127.0.0.1:8443"
CONFINED = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
UNMASKED = "--security-opt=unmask=/proc/*"
FILE_SERVER = "-m http.server 9000 --bind 127.0.0.1 --directory /lib64"
DOWNLOAD = """
from urllib.request import urlopen
own = open('/lib64/libc.so.6', 'rb').read()
print(urlopen('http://files.example:9000/libc.so.6').read() == own)
"""
DIGEST_OF_KEY = "import hashlib, os; print(hashlib.sha256(os.environb[b'KEY']).hexdigest())"


def least_privilege(layout):
    return [*CONFINED, UNMASKED, f"--security-opt=seccomp={layout / 'seccomp.json'}"]


def given_to_the_container(podman, source):
    copy = shutil.copytree(source, podman.scratch() / "copy")
    for path in (copy, *copy.iterdir()):
        os.chown(path, USER, USER)
    return copy


def attested_run(podman, owner, layout, images, *words, options=()):
    """Broker, enrolment and run, each in a container."""
    owner.as_owner("broker", "join-token", "-o", owner.broker.parent / "token.json")
    token = given_to_the_container(podman, owner.broker.parent) / "token.json"
    store = f"--volume={given_to_the_container(podman, owner.broker)}:/var/lib/enclave/broker"
    state = f"--volume={podman.scratch(USER)}:/var/lib/enclave"
    with podman.serving(*CONFINED, store, images["broker"]) as broker:
        network = f"container:{broker}"
        succeed(podman("exec", "--detach", broker, "python3", *FILE_SERVER.split()))
        enrol = [images["agent"], "enrol", f"--broker={BROKER}", "--token=/token", "--name=box"]
        succeed(podman.run(*CONFINED, state, f"--volume={token}:/token", *enrol, network=network))
        run = [images["agent"], "run", "/agent.bundle", f"--broker={BROKER}", *words]
        done = podman.run(*least_privilege(layout), state, *options, *run, network=network)
        audit = succeed(podman("exec", broker, "enclave", "broker", "audit"))
    return done, audit


def files_of(layout):
    files = (path for path in layout.rglob("*") if path.is_file())
    return {p.relative_to(layout): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def test_another_folder_cache_time_and_umask_give_the_same_images(exported, tmp_path):
    copy = shutil.copy(exported.bundle, tmp_path / "renamed")
    env = {"ENCLAVE_CACHE": tmp_path / "cache", "TZ": "Asia/Tokyo", "PYTHONHASHSEED": "7"}
    usual = os.umask(0o077)
    try:
        succeed(enclave("export", "oci", copy, "-o", "again", env=env, cwd=tmp_path))
    finally:
        os.umask(usual)
    assert files_of(tmp_path / "again") == files_of(exported.layout)


def test_skopeo_reads_and_verifies_both(exported, tmp_path):
    def skopeo(*words):
        command = [tool("skopeo"), "--insecure-policy", *words]
        return succeed(subprocess.run(command, capture_output=True, text=True))

    assert exported.said["warnings"] == []
    seen = {}
    for image in exported.said["images"]:
        source = f"oci:{exported.layout}:{image['name']}"
        seen[image["name"]] = json.loads(skopeo("inspect", source))
        assert seen[image["name"]]["Digest"] == image["digest"]
        skopeo("copy", "--preserve-digests", source, f"dir:{tmp_path / image['name']}")
    built = json.loads(exported.owner.as_owner("inspect", exported.bundle, "--json"))
    assert seen["agent"]["Labels"]["enclave-runner.measurement"] == built["measurement"]
    assert seen["agent"]["Layers"][0] == seen["broker"]["Layers"][0]


def test_no_image_holds_a_secret_or_a_set_id_file(exported):
    master_key = (exported.owner.broker / "master.key").read_bytes().strip()
    names = set()
    for blob in filter(tarfile.is_tarfile, (exported.layout / "blobs/sha256").iterdir()):
        with tarfile.open(blob) as layer:
            for member in layer:
                names.add(member.name)
                assert not member.mode & 0o6000, member.name
                content = layer.extractfile(member).read() if member.isfile() else b""
                assert exported.secret.encode() not in content, member.name
                assert master_key not in content, member.name
    assert {"agent.bundle", "usr/bin/bwrap", "etc/ssl/certs/ca-certificates.crt"} <= names


def test_podman_runs_both_through_an_attested_release(podman, exported, images):
    code = f"{DIGEST_OF_KEY}; print(os.path.exists('/agent.bundle')){DOWNLOAD}"
    done, audit = attested_run(
        podman,
        exported.owner,
        exported.layout,
        images,
        "--connect-to=files.example:9000:127.0.0.1:9000",
        *(f"--mount={AWKWARD}=/out", "--waive=cpus", "--", code),
        options=[f"--volume={podman.scratch(USER)}:/out"],
    )
    digest = hashlib.sha256(exported.secret.encode()).hexdigest()
    assert succeed(done).split() == [digest, "False", "True"]
    assert "host:box" in audit


def jail_verdict(podman, image, *options):
    checks = json.loads(podman.run(*options, image, "doctor", "--json").stdout)["checks"]
    return checks[0]["ok"], checks[0]["detail"]


def test_the_jail_needs_each_privilege_that_the_manual_names(podman, exported, images):
    needed = least_privilege(exported.layout)
    assert jail_verdict(podman, images["agent"], *needed)[0]
    for options, complaint in (
        ([word for word in needed if word != UNMASKED], "mount proc"),
        ([word for word in needed if "seccomp" not in word], "hostname"),
        ([*needed, "--user=0"], "uid map"),
    ):
        ok, detail = jail_verdict(podman, images["agent"], *options)
        assert not ok
        assert complaint in detail


@pytest.mark.parametrize("call", BEYOND_THE_JAIL["bubblewrap builds the jail"].split())
def test_the_jail_refuses_to_start_without(call, podman, exported, images, tmp_path):
    profile = json.loads((exported.layout / "seccomp.json").read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name != call]
    (tmp_path / "seccomp.json").write_text(json.dumps(profile))
    ok, detail = jail_verdict(podman, images["agent"], *least_privilege(tmp_path))
    assert not ok
    assert "Function not implemented" in detail


def test_a_gramine_bundle_runs_on_the_gramine_in_its_image(podman, tmp_path):
    tool("gramine-sgx-sign")
    owner = Deployment(tmp_path)
    manifest = write_agent(tmp_path / "agent", secrets=[{"name": "key", "env": "KEY"}])
    identity = owner.broker / "identity.json"
    owner.as_owner("build", manifest, "-o", "bundle", "--broker", identity, "--gramine")
    owner.as_owner("broker", "allow", "bundle", "--waive=console", "--waive=host_args")
    owner.as_owner("broker", "secret", "set", "probe/key", stdin="under-gramine")
    layout = tmp_path / "images"
    owner.as_owner("export", "oci", "bundle", "-o", layout)
    images = {name: podman.load(layout, name) for name in ("agent", "broker")}
    code = f"{DIGEST_OF_KEY}; print(os.path.isdir('/gramine/memory'))"
    trace = ["--env=LD_TRACE_LOADED_OBJECTS=1", "--entrypoint=/usr/lib/gramine/sgx/loader"]
    assert "not found" not in succeed(podman.run(*trace, images["agent"]))
    done, _ = attested_run(podman, owner, layout, images, "--backend=gramine-direct", "--", code)
    assert succeed(done).split() == [hashlib.sha256(b"under-gramine").hexdigest(), "True"]
