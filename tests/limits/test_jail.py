"""The jail's part in keeping the host and other runs unharmed."""

import fcntl
import os
import stat

import pytest

from attest.errors import BadInput
from enclave.config import Limits
from enclave.jail import landlock, mounts
from enclave.jail.cgroups import own_parents
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from enclave.limits.defaults import jail_defaults
from tests.jail.harness import Runner, python, run, shell, until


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
