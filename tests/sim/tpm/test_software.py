"""The life and death of swtpm."""

import asyncio
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from attest.errors import BadInput, Unavailable
from attest.tpm import TpmPublic, make_credential
from enclave.host.tpm.enrolment import activate, endorsement
from enclave.testing import extend_pcr
from sim.tpm.software import STATE_FILE, SoftwareTpm
from sim.tpm.vendor import TpmFactory, TpmVendor
from tests.attest.tpm.support import quote_of, tool
from tests.support import eventually


def folder_of(tcti):
    return Path(tcti.partition("=")[2]).parent


def processes_of(tcti):
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if bytes(folder_of(tcti)) in (command := path.read_bytes()):
                found[Path(command.split(b"\0")[0].decode()).name] = int(path.parent.name)
    return found


def is_gone(tcti):
    return not folder_of(tcti).exists() and not processes_of(tcti)


async def test_many_run_apart_from_one_folder_and_leave_it_unchanged(tpm_state, identity):
    saved = (tpm_state / STATE_FILE).read_bytes()
    async with AsyncExitStack() as stack:
        tpms = await asyncio.gather(
            *[stack.enter_async_context(SoftwareTpm(tpm_state)) for _ in range(6)]
        )
        extend_pcr(tpms[0].tcti, 7, bytes(32))
        untouched = [quote_of(tpm, identity)["tpm_quote"]["pcrs"][7] == "00" * 32 for tpm in tpms]
    assert untouched == [False] + [True] * 5
    assert all(is_gone(tpm.tcti) for tpm in tpms)
    assert (tpm_state / STATE_FILE).read_bytes() == saved


async def test_a_cancelled_start_leaves_nothing(tpm_state):
    tpm = SoftwareTpm(tpm_state)
    starting = asyncio.create_task(tpm.__aenter__())
    await asyncio.sleep(0)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert is_gone(tpm.tcti)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_kill_9_of_the_parent_leaves_nothing(tpm_state, kill):
    code = """
import pathlib, sys
from sim.tpm.software import SoftwareTpm
with SoftwareTpm(pathlib.Path(sys.argv[1])) as tpm:
    print(tpm.tcti, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-c", code, tpm_state]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        tcti = parent.stdout.readline().strip()
        ours = {os.readlink(f"/proc/{parent.pid}/fd/{number}") for number in (0, 1)}
        swtpm = processes_of(tcti)["swtpm"]
        assert ours.isdisjoint(os.readlink(f"/proc/{swtpm}/fd/{number}") for number in (0, 1, 2))
        kill(parent.pid, signal.SIGKILL)
    eventually(lambda: is_gone(tcti))


def test_only_this_user_can_reach_it(tpm, tpm_state):
    folder = folder_of(tpm.tcti)
    for path in (folder, folder / "tpm", folder / "tpm.ctrl", tpm_state, tpm_state / STATE_FILE):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_abrupt_stops_never_lead_to_a_lockout(tpm_state, identity, tmp_path):
    """A TPM counts a failure when it stops uncleanly after using a protected key. Three lock it."""
    shutil.copytree(tpm_state, tmp_path, dirs_exist_ok=True)
    ek, ak = TpmPublic.parse(identity.ek_public), TpmPublic.parse(identity.ak_public)
    for persist in [True, False] * 4:
        with SoftwareTpm(tmp_path, persist=persist) as tpm:
            assert activate(tpm.tcti, identity, *make_credential(ek, ak.name, b"s")) == b"s"
            tool(tpm, "createprimary", "-G", "ecc", "-c", tmp_path / "key")
            tool(tpm, "create", "-G", "ecc", "-C", tmp_path / "key")
            if not persist:
                os.kill(processes_of(tpm.tcti)["swtpm"], signal.SIGKILL)
    with SoftwareTpm(tmp_path) as tpm:
        assert "TPM2_PT_LOCKOUT_COUNTER: 0x0\n" in tool(tpm, "getcap", "properties-variable")


def test_a_tpm_that_dies_fails_the_quote_and_is_cleared_up(tpm_state, identity):
    with SoftwareTpm(tpm_state) as tpm:
        os.kill(processes_of(tpm.tcti)["swtpm"], signal.SIGKILL)
        eventually(lambda: "swtpm" not in processes_of(tpm.tcti))
        with pytest.raises(Unavailable, match="TPM"):
            quote_of(tpm, identity)
    assert is_gone(tpm.tcti)


def test_missing_and_damaged_state_and_missing_swtpm(tpm_state, tmp_path, monkeypatch):
    def failure(folder):
        tpm = SoftwareTpm(folder)
        with pytest.raises(Unavailable) as caught, tpm:
            pass
        assert is_gone(tpm.tcti)
        return str(caught.value)

    assert "no software TPM in" in failure(tmp_path)
    (tmp_path / STATE_FILE).write_bytes((tpm_state / STATE_FILE).read_bytes()[:700])
    assert "remove that folder" in failure(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install swtpm" in failure(tpm_state)


async def test_racing_to_manufacture_makes_one_tpm(tpm_vendor, tmp_path):
    factory = tpm_vendor.make_factory()

    def first_run():
        factory.manufacture(tmp_path)
        with SoftwareTpm(tmp_path, persist=True) as tpm:
            return endorsement(tpm.tcti)

    first, *others = await asyncio.gather(*[asyncio.to_thread(first_run) for _ in range(3)])
    assert others == [first, first]
    assert first.ek_chain == factory.chain


def test_a_failed_first_start_saves_no_half_made_tpm(tmp_path):
    with pytest.raises(KeyError), SoftwareTpm(tmp_path, persist=True):
        raise KeyError
    assert list(tmp_path.iterdir()) == []


def test_stored_vendors_carry_a_version(tpm_vendor):
    assert TpmVendor.from_json(tpm_vendor.to_json()).root == tpm_vendor.root
    with pytest.raises(BadInput, match="format 2"):
        TpmVendor.from_json(json.dumps(json.loads(tpm_vendor.to_json()) | {"version": 2}))
    for damaged in ("", "[]", '{"version": 1, "factory": 1}', tpm_vendor.to_json()):
        with pytest.raises(BadInput, match="damaged"):
            TpmFactory.from_json(damaged)
