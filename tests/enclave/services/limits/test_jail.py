"""The jail's part in keeping the host and other runs unharmed."""

import fcntl
import os
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from attest.errors import BadInput
from enclave.config import Limits
from enclave.jail import landlock, mounts
from enclave.jail.cgroups import own_parents
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from tests.enclave.jail.harness import NOBODY, Runner, python, run, shell
from tests.support import until


def test_without_cgroups_the_defaults_fall_back_and_the_manifest_still_wins():
    code = """
        while open('/proc/self/oom_score_adj').read() != '1000\\n':
            pass
        say(os.sysconf('SC_OPEN_MAX'))
    """
    with Runner("unprivileged", "no-cgroups") as runner:
        ran = runner(python(code, limits=Limits(open_files=40, time=20), defaults=jail_defaults()))
    assert ran.said == 40
    assert ran.enforcement == {
        "memory": "sampled every 250 ms",
        "open_files": "RLIMIT_NOFILE",
        "processes": "RLIMIT_NPROC",
        "time": "timer",
    }


async def test_an_agent_cannot_make_others_wait_for_a_file_by_leasing_it(tmp_path):
    (tmp_path / "shared").touch()
    code = f"""
        import fcntl
        file = os.open("/in/shared", os.O_RDONLY)
        say([outcome(fcntl.fcntl, file, {fcntl.F_SETLEASE}, fcntl.F_WRLCK),
             outcome(fcntl.lockf, file, fcntl.LOCK_SH), outcome(os.dup, file)])
    """
    assert (await run(python(code, mounts=[Mount(tmp_path, "/in")]))).said == ["ENOSYS", "ok", "ok"]


async def test_a_litter_of_sockets_is_named_where_each_would_need_hiding(tmp_path, monkeypatch):
    monkeypatch.setattr(landlock, "guards_sockets", bool)
    for number in range(mounts.MAX_HIDDEN_SOCKETS + 1):
        os.mknod(tmp_path / str(number), stat.S_IFSOCK)
    with pytest.raises(BadInput, match="more than 256 unix sockets"):
        await run(shell("true", mounts=[Mount(tmp_path, "/out", writable=True)]))


@pytest.mark.skipif("cpus" not in own_parents(), reason="needs control groups")
async def test_a_kill_does_not_wait_for_a_starved_jail_to_get_its_turn(tmp_path):
    """Checked by the quota, since a clock would make this flaky. The benchmark has the times."""
    out = Mount(tmp_path, "/out", writable=True)
    spec = shell("touch /out/up; exec sleep 20", mounts=[out], limits=Limits(cpus=0.5))
    async with start_jail(spec) as jail:
        await until((tmp_path / "up").exists)
        jail.kill()
        assert len(list(jail.enforcer.groups.loosened())) == 1
        ended = await jail.wait()
    assert (ended.code, ended.usage.cpu_seconds is None) == (137, False)


@pytest.mark.parametrize("mode", [0, 0o100, 0o400, "deep"])
def test_a_socket_stays_hidden_though_an_earlier_agent_kept_the_search_from_it(mode):
    bury = f"""
        if {mode!r} != "deep":
            os.chmod("/out/box", {mode!r})
        else:
            os.chdir("/out")
            for _ in range(20):
                os.mkdir("d" * 250), os.chdir("d" * 250)
            os.rename("/out/box", "box")
        say("buried")
    """
    dig = """
        import socket
        os.chdir("/out")
        while outcome(os.chdir, "d" * 250) == "ok":
            pass
        outcome(os.chmod, "box", 0o700)
        say(outcome(socket.socket(socket.AF_UNIX).connect, "box/service"))
    """
    with (
        tempfile.TemporaryDirectory() as top,
        socket.socket(socket.AF_UNIX) as server,
        Runner("unprivileged", "no-landlock") as runner,
    ):
        os.mkdir(f"{top}/box")
        server.bind(f"{top}/box/service")
        server.listen()
        for each in (top, f"{top}/box", f"{top}/box/service"):
            os.chown(each, os.getuid() or NOBODY, -1 if os.getuid() else NOBODY)
        out = [Mount(Path(top), "/out", writable=True)]
        assert runner(python(bury, mounts=out)).said == "buried"
        assert runner(python(dig, mounts=out)).said == "ENOENT"
        os.chmod(top, 0o300)
        with pytest.raises(BadInput, match="cannot be searched for unix sockets"):
            runner(python(dig, mounts=out))
