"""All that needs no Gramine: the translation, the exposures and the warnings."""

import json

import msgspec
import pytest

from attest.errors import BadInput
from enclave.backends.gramine import places
from enclave.backends.gramine.packaging import warnings_for
from enclave.backends.gramine.translate import translate
from enclave.bundle.index import FILE, FOLDER, Entry
from enclave.config import Agent, BundleConfig, Folder, Limits, NetworkRule, Secret, Sgx
from enclave.contract import layout
from enclave.manifest import load_manifest
from enclave.manifest.exposure import exposures, unwaived
from tests.agents import write_agent
from tests.enclave.builder.support import BROKER

SITE = "/usr/lib/python3.11/site-packages"
GRAMINE = {"sgx/libpal.so": "1" * 64, "libsysdb.so": "2" * 64, "runtime/glibc/libc.so.6": "3" * 64}
TRUSTED = ["/app/agent.py", "/usr/bin/python3", "/usr/bin/tool.py", f"{SITE}/p/x.so"]
TRUSTED += [f"{SITE}/p/data.json", "/etc/hosts", layout.CONFIG, layout.BOOT_SCRIPT]
TRUSTED += ["/enclave/modules/stdlib.index", "/data/model.pack", "/data/script.py"]
TRUSTED += ["/usr/lib/python3.11/encodings/aliases.py"]
SERVED = ["/usr/lib/python3.11/os.py", f"{SITE}/p/x.py", f"{SITE}/p-1.dist-info/METADATA"]
OTHERS = ["/enclave/modules/stdlib.pack", "/lib64/libc.so.6"]
ENTRIES = [Entry(path, FILE, 1, "a" * 64) for path in (*TRUSTED, *SERVED, *OTHERS)]
ENTRIES += [Entry("/out", FOLDER)]
OPEN = BundleConfig(
    Agent("a", "agent.py", ("ARGUMENT",), host_args=True, host_stdin=True, env={"A": "VALUE"}),
    BROKER,
    files=(Folder("/data", "measured"), Folder("/in", "read"), Folder("/out", "write")),
    network=(NetworkRule("api.example"), NetworkRule("db.example", 5432)),
    secrets=(Secret("key", file="/run/secrets/key"),),
)


def manifest_of(entries=ENTRIES, limits=None, **sgx):
    config = msgspec.structs.replace(OPEN, limits=limits or Limits())
    return translate(config, Sgx(**sgx), entries, GRAMINE)


def test_even_the_most_open_manifest_gives_the_host_no_argv_environment_or_debugger():
    manifest = manifest_of()
    text = json.dumps(manifest)
    for word in ("insecure", "passthrough", "_src_file", "debug__", "ARGUMENT", "VALUE", "file:/"):
        assert word not in text
    sgx = manifest["sgx"]
    assert (sgx["debug"], sgx["file_check_policy"]) == (False, "strict")
    assert (sgx["remote_attestation"], manifest["loader"]["log_level"]) == ("dcap", "error")
    assert manifest["loader"]["argv"] == [layout.PYTHON, "-I", "-S", layout.BOOT_SCRIPT]
    assert {"type": "tmpfs", "path": "/run/secrets"} in manifest["fs"]["mounts"]


def test_gramine_trusts_what_native_code_opens_and_allows_no_source_in_place():
    sgx = manifest_of()["sgx"]
    assert {each["uri"] for each in sgx["trusted_files"]} == {
        "file:enclave-bundle.json",
        "file:libos/runtime/glibc/libc.so.6",
        *(f"file:root{path}" for path in TRUSTED),
    }
    assert sgx["allowed_files"] == [
        "file:mirror/",
        "file:root/enclave/modules/stdlib.pack",
        "file:host/in/",
        "file:host/out/",
    ]


@pytest.mark.parametrize("number", range(len(ENTRIES)))
def test_every_entry_counts_whether_or_not_gramine_lists_it(number):
    changed = list(ENTRIES)
    changed[number] = msgspec.structs.replace(changed[number], size=2)
    assert manifest_of(changed) != manifest_of()


def test_neither_the_order_of_entries_nor_the_manifests_own_file_counts():
    own = [Entry(path, FILE, 1, "b" * 64) for path in places.LAUNCH_FILES]
    assert json.dumps(manifest_of([*own, *reversed(ENTRIES)])) == json.dumps(manifest_of())


@pytest.mark.parametrize(
    ("limits", "sgx", "size", "threads"),
    [
        (Limits(), {}, "1024M", 74),
        (Limits(memory=512 << 20, processes=20), {}, "256M", 30),
        (Limits(), {"edmm": True}, "1024M", 12),
        (Limits(memory=8 << 30), {"enclave_size": 1 << 28, "enclave_threads": 19}, "256M", 19),
    ],
)
def test_size_and_threads_follow_the_limits_unless_they_are_set(limits, sgx, size, threads):
    found = manifest_of(limits=limits, **sgx)["sgx"]
    assert (found["enclave_size"], found["max_threads"]) == (size, threads)
    assert found["edmm_enable"] == found["use_exinfo"] == ("edmm" in sgx)


@pytest.mark.parametrize(("asked", "given"), [(None, 4096), (64, 4096), (20_000, 20_000)])
def test_gramine_allows_as_many_open_files_as_the_manifest_asks_for(asked, given):
    assert manifest_of(limits=Limits(open_files=asked))["sys"]["fds"]["limit"] == given


@pytest.mark.parametrize(("typed", "advised"), [("3GiB", "4096MiB"), ("64MiB", "256MiB")])
def test_a_size_that_sgx_cannot_have_is_refused_with_one_that_it_can(tmp_path, typed, advised):
    with pytest.raises(BadInput, match=f"power of two.*{advised}"):
        load_manifest(write_agent(tmp_path, limits={"enclave_size": typed}))


@pytest.mark.parametrize(
    ("sgx", "cause"),
    [
        ({"enclave_size": 1 << 50}, "over the limit of 64 GiB"),
        ({"enclave_size": 1 << 41, "edmm": True}, "over the limit of 1024 GiB"),
        ({"enclave_size": 1 << 28, "enclave_threads": 400}, "400 threads leave too little"),
    ],
)
def test_no_bundle_has_an_enclave_measured_that_no_build_would_make(sgx, cause):
    with pytest.raises(BadInput, match=cause):
        manifest_of(**sgx)


@pytest.mark.parametrize("name", ["it'''s", "\x1b[0m", "\x7f"])
def test_a_name_that_gramines_parser_would_choke_on_is_refused(name):
    with pytest.raises(BadInput, match="Gramine cannot read the name"):
        manifest_of([Entry(f"/data/{name}", FILE, 1, "a" * 64)])


def test_each_opening_to_the_host_is_named_and_waived_by_its_name():
    found = exposures(OPEN)
    names = ["console", "host_args", "host_stdin", "/in", "/out", "db.example:5432"]
    assert [each.name for each in found] == names
    assert [each.name for each in unwaived(found, ["console, /in", "all", "/"])] == [
        name for name in names if name not in ("console", "/in")
    ]
    assert [each.name for each in exposures(BundleConfig(Agent("a", "a.py"), BROKER))] == names[:1]


@pytest.mark.parametrize(
    ("source", "warned"),
    [
        ("import socket as s\ns.send_fds()", ":2 uses socket.send_fds. Under Gramine, sending"),
        ("from os import pidfd_open as P\nP()", "Use `waitpid`"),
        ("import fcntl, multiprocessing\nfcntl.flock(1, 2), multiprocessing.Lock()", None),
        ("import subprocess\nsubprocess.run([])  # os.splice", None),
        ("from . import os\nos.splice()", None),
        ("def (", None),
        ("\0", None),
    ],
)
def test_the_build_warns_of_what_gramine_lacks(source, warned):
    found = list(warnings_for("/app/a.py", source.encode()))
    assert [warned in each for each in found] == ([True] if warned else [])
