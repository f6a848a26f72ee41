"""Same inputs, same measurement; any other input, another."""

import asyncio
import os
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import msgspec
import pytest

from attest.errors import BadInput
from enclave.backends.measuring import read_bundle
from enclave.builder import build as building
from enclave.builder import elf
from enclave.builder.libraries import loader_cache
from enclave.bundle.layers import Layer
from tests.enclave.builder.support import BROKER, MANIFEST, build, certificate_and_key, write_agent
from tests.support import REPOSITORY


def copy_of(plain, folder):
    return shutil.copytree(plain.path.with_suffix(""), folder)


@pytest.mark.slow
def test_another_folder_time_umask_and_cache_give_the_same_bytes(plain, tmp_path, monkeypatch):
    folder = write_agent(tmp_path / "d'été two")
    os.utime(folder / "agent.py", (1, 1))
    (folder / "agent.py").chmod(0o600)
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path / "cold cache"))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("PYTHONOPTIMIZE", "2")
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    steps = []
    old_umask = os.umask(0o077)
    try:
        with ThreadPoolExecutor() as pool:  # at once, into one empty cache
            outputs = [tmp_path / "1.bundle", tmp_path / "2.bundle"]
            both = list(pool.map(lambda to: build(folder, to, progress=steps.append), outputs))
    finally:
        os.umask(old_umask)
    assert {built.measurement for built in both} == {plain.measurement}
    assert outputs[0].read_bytes() == outputs[1].read_bytes() == plain.path.read_bytes()
    assert sum(step.startswith("Packing Python") for step in steps) == 1


def test_the_bundle_is_a_plain_tar_that_names_no_folder_of_this_machine(plain):
    assert read_bundle(plain.path).measurement == plain.measurement
    with tarfile.open(plain.path, "r:") as tar:
        assert all(member.isfile() or member.isdir() for member in tar)
        names = tar.getnames()
    assert {"root/lib64/libc.so.6", "root/usr/bin/python", "root/app/agent.py"} <= set(names)
    assert not [name for name in names if "/tkinter" in name or "enclave/bundle" in name]
    data = plain.path.read_bytes()
    folders = {REPOSITORY, plain.path.parent, Path(sys.prefix), Path(sys.base_prefix)}
    for folder in folders - {Path("/usr"), Path("/usr/local")}:
        assert os.fsencode(folder) not in data


def test_each_input_moves_the_measurement(plain, tmp_path):
    changes = [
        {"agent.py": "pass \n"},
        {"enclave.toml": MANIFEST + '[[network]]\nhost = "example.com"\n'},
        {"enclave.toml": MANIFEST + "[limits]\nprocesses = 9\n"},
    ]
    output = tmp_path / "out.bundle"
    found = [
        build(write_agent(copy_of(plain, tmp_path / str(number)), change), output).measurement
        for number, change in enumerate(changes)
    ]
    folder = copy_of(plain, tmp_path / "same")
    other_broker = msgspec.structs.replace(BROKER, ca="another CA")
    found.append(build(folder, output, broker=other_broker).measurement)
    (folder / "agent.py").chmod(0o755)
    found.append(build(folder, output).measurement)
    assert len({plain.measurement, *found}) == len(found) + 1


def test_a_rebuild_redoes_the_agent_alone_and_ignores_what_is_not_measured(plain, tmp_path):
    folder = write_agent(
        copy_of(plain, tmp_path / "agent"), {"enclave.toml": f"# a remark\n{MANIFEST}", ".env": ""}
    )
    steps = []
    for _ in range(2):  # the second time, its own output lies in the folder
        built = build(folder, folder / "output", locked=True, progress=steps.append)
        assert built.measurement == plain.measurement
    assert set(steps) == {"Adding the agent", "Writing the bundle"}
    assert built.warnings == (f"Left out {folder}/.env: files of that name hold credentials.",)


def test_folders_and_a_cas_key_are_treated_by_their_kind(plain, tmp_path):
    certificate, key = certificate_and_key()
    manifest = MANIFEST + (
        '[[files]]\npath = "/data"\nfrom = "data"\nmode = "measured"\n'
        '[[files]]\npath = "/srv/out"\nfrom = "out"\nmode = "write"\n'
        '[[network]]\nhost = "127.0.0.1"\nca = "ca.pem"\n'
    )
    files = {"enclave.toml": manifest, "data/é.txt": "1", "out/old": "", "ca.pem": certificate}
    folder = write_agent(copy_of(plain, tmp_path / "agent"), files)
    loaded = building.load_manifest(folder)
    (folder / "ca.pem").write_bytes(certificate + key)
    built = build(loaded, tmp_path / "a.bundle")
    paths = {entry.path for entry in read_bundle(built.path).entries}
    assert {"/data/é.txt", "/srv/out"} <= paths
    assert not [path for path in paths if path.startswith(("/srv/out/", "/app/out"))]
    assert key.splitlines()[1] not in built.path.read_bytes()


def test_a_failed_build_keeps_the_old_output(plain, tmp_path):
    folder = write_agent(copy_of(plain, tmp_path / "agent"), {".enclaveignore": "*.py"})
    output = tmp_path / "agent.bundle"
    output.write_text("the last good one")
    with pytest.raises(BadInput, match=r"The entry agent\.py is not in the bundle"):
        build(folder)
    assert output.read_text() == "the last good one"
    with pytest.raises(BadInput, match="exists and is not a bundle"):
        build(folder, folder / "agent.py")
    with pytest.raises(BadInput, match="does not exist"):
        build(folder, tmp_path / "nowhere" / "a.bundle")


def test_a_name_that_is_not_utf_8_is_named(plain, tmp_path):
    folder = write_agent(copy_of(plain, tmp_path / "agent"), {os.fsdecode(b"caf\xe9"): ""})
    with pytest.raises(BadInput, match=r"caf.* is not UTF-8"):
        build(folder)


def test_a_cancelled_build_writes_nothing(plain, tmp_path, monkeypatch):
    folder = copy_of(plain, tmp_path / "agent")
    writing, cancelled = threading.Event(), threading.Event()
    monkeypatch.setattr(Layer, "copy_into", lambda *_: (writing.set(), cancelled.wait()))

    async def cancel_midway():
        task = asyncio.create_task(building.build(folder, tmp_path / "a.bundle", broker=BROKER))
        await asyncio.to_thread(writing.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(cancel_midway())  # which waits for the build's thread
    assert os.listdir(tmp_path) == ["agent"]


def test_glibc_reads_our_loader_cache(tmp_path):
    names = ["libz.so.1", "libssl.so.3", "libx10.so", "libx9.so", "libx.so", "libx-a.so.1"]
    (tmp_path / "cache").write_bytes(loader_cache({name: f"/usr/lib/{name}" for name in names}))
    listing = subprocess.check_output(["/sbin/ldconfig", "-p", "-C", tmp_path / "cache"], text=True)
    order = ["libz.so.1", "libx10.so", "libx9.so", "libx.so", "libx-a.so.1", "libssl.so.3"]
    assert [line.split()[-1] for line in listing.splitlines()[1:7]] == [
        f"/usr/lib/{name}" for name in order
    ]


def test_a_damaged_elf_file_is_no_crash():
    chance = random.Random(3)
    data = Path("/bin/true").read_bytes()
    assert "libc.so.6" in elf.read_linkage(BytesIO(data)).needed
    assert elf.read_linkage(BytesIO(data[:18] + struct.pack("<H", 183) + data[20:])) is None  # Arm
    outcomes = set()
    for _ in range(40):
        damaged = bytearray(data[: chance.choice([40, 900, len(data)])])
        for _ in range(6):
            damaged[chance.randrange(min(len(damaged), 900))] = chance.randrange(256)
        outcomes.add(type(elf.read_linkage(BytesIO(damaged))))
    assert outcomes == {elf.Linkage, type(None)}


@pytest.mark.slow
def test_a_service_is_told_of_each_limit_that_it_would_use_up(tmp_path):
    limits = '[limits]\ntime = "7d"\negress = "1GiB"\n'
    listen = '[[listen]]\nport = 8000\nnames = ["localhost"]\nallow = ["client:ops"]\n'
    built = build(write_agent(tmp_path / "agent", {"enclave.toml": MANIFEST + limits + listen}))
    assert [each.split()[0] for each in built.warnings] == ["`time`", "`egress`"]
