"""Checkpoints under the image's own kernel, and through the carrier."""

import sqlite3
from contextlib import closing

import pytest

from tests.agents import write_agent
from tests.enclave.services.state.support import FILES, IMPORTS
from tests.enclave.services.state.test_runs import WRITERS
from tests.support import enclave

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_killed_vms_live_database_comes_back_whole(tmp_path):
    write_agent(tmp_path / "a", files=FILES[:1])
    code = IMPORTS + WRITERS.replace("MODE", "WAL") + "print(flush=True); os.kill(os.getppid(), 9)"
    here = {"env": {"ENCLAVE_HOME": tmp_path / "home"}, "cwd": tmp_path}
    words = ["--dev", "--backend=vm", "--vm-cpus=1", "--mount=/state=out", "--", code]
    done = enclave("run", "a", *words, **here)
    assert (done.returncode, len(done.stdout.split())) == (137, 5), done.stderr
    assert enclave("unseal", "out", "--dev", "-o", "opened", **here).returncode == 3
    with closing(sqlite3.connect(tmp_path / "opened" / "bank.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT SUM(sum), COUNT(*) FROM accounts").fetchone() == (0, 200)
