"""The room as a part of its bundle: how it is declared, measured and granted."""

import json
import shutil
from datetime import UTC, datetime

import msgspec
import pytest

import enclave
import enclave.builder.build
from attest.errors import BadInput, Refused, Unavailable
from attest.policy import Facts, Grant, Policy, decide
from enclave.backends import plan_launch
from enclave.backends.gramine import backend
from enclave.backends.measuring import read_bundle
from enclave.bundle.stage import stage
from enclave.config import Exec
from enclave.contract.rooms import MAX_INPUT_BYTES
from enclave.manifest import load_manifest
from enclave.manifest.values import MAX_ROOM_OUTPUT
from enclave.services.rooms.room import booted_room
from tests import support
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.services.rooms.support import LIMITS, seen, write_caller

SECRETS = {"key": "sk-0123456789abcdef", "pem": "another-secret-value"}


def test_an_empty_section_gives_a_room_with_default_limits(tmp_path):
    assert load_manifest(write_agent(tmp_path)).exec is None
    assert load_manifest(write_agent(tmp_path, exec={})).exec == Exec(10, 2**28, 64, 2**16, 1000)
    with pytest.raises(BadInput, match=r"exec\.output.*more than a room can return"):
        load_manifest(write_agent(tmp_path, exec={"output": "5MiB"}))
    assert 2 * MAX_ROOM_OUTPUT <= MAX_INPUT_BYTES  # so both streams fit on the line


async def test_the_rooms_measurement_follows_its_limits_and_not_the_agents_files(owner, tmp_path):
    async def room(name, code=None, **sections):
        manifest = write_caller(tmp_path / name, code, **sections)
        identity = owner.broker / "identity.json"
        return (await enclave.build(manifest, tmp_path / "x.bundle", broker=identity)).config.rooms

    assert await room("other", "pass", network=[], secrets=[], files=[]) == (owner.room,)
    assert await room("longer", exec={**LIMITS, "time": "3s"}) != (owner.room,)


@pytest.mark.slow
def test_the_room_is_measured_from_the_bytes_launched(owner, tmp_path):
    def measurements(path):
        with stage(path) as staged:
            return staged.digest, plan_launch(staged.room(), "sim").measurement

    changed = tmp_path / "changed.bundle"
    changed.write_bytes(owner.bundle.read_bytes().replace(b'"entry":"__snip', b'"entry":"__Snip'))
    honest, altered = measurements(owner.bundle), measurements(changed)
    assert honest[1] == owner.room
    assert set(honest).isdisjoint(altered)

    with stage(owner.bundle) as staged:
        (staged.room().root / "etc" / "added").touch()
    with stage(owner.bundle) as staged:
        assert not (staged.room().root / "etc" / "added").exists()


async def test_a_bundle_that_pins_another_room_than_it_shows_is_refused(tmp_path, monkeypatch):
    honest = enclave.builder.build.build_room

    def pin_another(*arguments):
        layer, config = honest(*arguments)
        pinned = msgspec.structs.replace(config.exec, measurement="ab" * 32)
        return layer, msgspec.structs.replace(config, exec=pinned)

    monkeypatch.setattr(enclave.builder.build, "build_room", pin_another)
    built = await enclave.build(write_caller(tmp_path / "a"), tmp_path / "x.bundle", dev=True)
    with pytest.raises(Refused, match="its room is not the one that its configuration pins"):
        read_bundle(built.path)


def test_a_room_is_never_the_agent_even_under_a_grant_by_signer():
    signer = {"mrsigner": "cd" * 32, "product": 0}
    policy = Policy((Grant(agent="a", **signer, min_svn=0, tpm=False, rooms=("ab" * 32,)),))

    def refusal(measurement):
        platform = {"svn": 0, "tcb_status": "UpToDate", "advisories": ()}
        facts = Facts(agent="a", measurement=measurement, **signer, **platform)
        return decide(policy, facts, datetime.now(UTC)).refusal

    assert refusal("ef" * 32) is None
    assert refusal("ab" * 32).code == "measurement-mismatch"


LOADED = """
import gc, types
modules = [each for each in gc.get_objects() if type(each) is types.ModuleType]
print(json.dumps(any(".room" in vars(each).get("__name__", "") for each in modules)))
call("print('in the room')")
"""


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.slow
def test_dev_needs_no_step_and_only_exec_loads_the_room(tmp_path, wanted):
    manifest = write_caller(tmp_path / "agent", LOADED, secrets=[])
    if not wanted:
        manifest.write_text(manifest.read_text().partition("[exec]")[0])
    done = support.enclave("run", manifest, "--dev", env={"PYTHONPROFILEIMPORTTIME": "1"})
    in_guest, result = map(json.loads, done.stdout.splitlines())
    on_host = [
        name in done.stderr
        for name in ("enclave.services.rooms", "attest.broker.attestation.rooms")
    ]
    assert [in_guest, *on_host, ".room" in done.stderr] == [wanted] * 4
    assert result["text"] == "in the room" if wanted else result["raised"] == "no-exec"


UNDER_GRAMINE = """
call("import os; print(os.path.exists('/gramine/memory'), os.listdir('/app'), open('a').read())", {"a": "passed"})
call("import ctypes; print('before'); ctypes.string_at(0)")
call("print('begun')\\nwhile True: pass")
call("held = [b'x' * 2**20 for _ in range(600)]")
call("import socket; print([socket.socket().connect_ex(('127.0.0.2', p)) for p in (7001, 7002)])")
call("import os; print(os.access('/dev/tty', os.R_OK), os.access('/dev/tty', os.W_OK))")
"""  # noqa: E501


@needs_gramine
@pytest.mark.slow
async def test_under_gramine_the_room_is_an_enclave_of_its_own(tmp_path):
    manifest = write_caller(tmp_path / "agent", UNDER_GRAMINE, exec={"time": "5s"})
    built = await enclave.build(manifest, tmp_path / "x.bundle", dev=True, gramine=True)
    first = shutil.move(built.path, tmp_path / "first.bundle")
    await enclave.build(manifest, built.path, dev=True, gramine=True)
    assert first.read_bytes() == built.path.read_bytes()
    assert read_bundle(built.path).config.rooms == built.config.rooms

    with stage(built.path) as staged:
        room = plan_launch(staged.room(), "gramine-direct").enclave
    assert (room.mrenclave,) == built.config.rooms != (built.enclave.mrenclave,)
    assert room.mrsigner != built.enclave.mrsigner

    async with enclave.Runner(dev=True, backend="gramine-direct") as runner:
        results = seen(await runner.run(built.path, secrets=SECRETS))
    assert [each["text"] for each in results] == [
        "True [] passed",
        "before\n[crashed]",
        "begun\n[stopped at the time limit]",
        results[3]["text"],
        "[111, 111]",
        "False False",
    ]
    assert results[3]["text"].endswith("MemoryError\n[exit code 1]")  # its enclave is full


@needs_gramine
@pytest.mark.slow
async def test_the_real_sgx_loader_takes_the_room_as_far_as_the_device(tmp_path, monkeypatch):
    """With stand-ins for the device and the socket, so it is refused the enclave itself."""
    monkeypatch.setattr(backend.GramineSgx, "require", lambda *_, **__: None)
    monkeypatch.setattr(backend, "DEVICE", "/dev/zero")
    monkeypatch.setattr(backend, "AESM_SOCKET", write_caller(tmp_path / "agent"))
    built = await enclave.build(tmp_path / "agent", tmp_path / "x.bundle", dev=True, gramine=True)
    with stage(built.path) as staged:
        room = staged.room()
        launch = plan_launch(room, "gramine-sgx")
        assert (launch.simulated, (launch.measurement,)) == (False, built.config.rooms)
        with pytest.raises(Unavailable, match="Enclave creation IOCTL failed"):
            async with booted_room(launch, room.config.limits, frozenset()):
                pass
