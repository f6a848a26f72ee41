"""An owner and a host that share no files, with the commands that users type."""

import json
import shutil

import pytest

from tests.agents import probe, write_agent
from tests.deployment import Deployment
from tests.enclave.services.sealed.support import read_tree
from tests.support import enclave

pytestmark = pytest.mark.slow

FILES = [{"path": "/state", "mode": "write", "sealed": True}]
APPENDS = """
import enclave_agent, os, sys
with open('/state/log', 'a+') as log:
    log.write(sys.argv[1])
    log.seek(0)
    print(log.read(), flush=True)
enclave_agent.checkpoint()
open('/state/lost', 'w').close()
os.kill(os.getppid(), 9)
"""


class Scene(Deployment):
    def attempt(self, *words):
        return enclave(*words, env={"ENCLAVE_HOME": self.owner / "state"}, cwd=self.owner)

    def append(self, option, job, text):
        words = ["--broker", self.url, "--mount", "/state=out", option, job]
        words += ["--take-over"] if option == "--order" else []
        return self.as_host("run", "agent.bundle", *words, "--", *probe(APPENDS), text)

    def unsealed(self, *words, code=3):
        shutil.rmtree(self.owner / "opened", ignore_errors=True)
        done = self.attempt("unseal", self.host / "out", "-o", "opened", *words)
        assert done.returncode == code, done.stderr
        return read_tree(self.owner / "opened")


def test_an_owner_opens_continues_and_restores_the_state_of_killed_runs(tmp_path):
    scene = Scene(tmp_path, any_store=False)
    scene.publish(write_agent(scene.owner / "agent", files=FILES), "agent.bundle")
    create = "create", "probe", "--output", "/state"
    with scene.serving() as scene.url:
        scene.enrol(scene.url)
        job = scene.as_owner("broker", "job", *create).strip()
        refused = scene.attempt("broker", "order", *create, "--after", job)
        assert (refused.returncode, "has no checkpoint" in refused.stderr) == (2, True)
        assert scene.append("--job", job, "a").stdout == "a\n"
        assert scene.unsealed("--job", job) == {"log": b"a"}
        order = scene.as_owner("broker", "order", *create, "--after", job).strip()
        assert scene.append("--order", order, "b").stdout == "ab\n"
        scene.as_owner("broker", "backup", "backup")
        assert scene.append("--order", order, "c").stdout == "abc\n"
    shown = json.loads(scene.as_owner("broker", "state", "show", order, "--json"))["state"]
    assert (shown["id"], shown["holder"], len(shown["history"])) == (job, order, 3)
    assert scene.attempt("unseal", scene.host / "out", "--job", job, "-o", "no").returncode == 1
    assert scene.unsealed("--job", order, "--checkpoint", "1") == {"log": b"a"}

    for path in scene.broker.glob("store.db*"):
        path.unlink()
    unverified = scene.unsealed("--job", order, "--checkpoint", "last", "--unverified", code=4)
    assert (unverified["log"], len(unverified)) == (b"abc", 2)
    scene.as_owner("broker", "restore", "backup")
    with scene.serving() as scene.url:
        assert "order is suspended" in scene.append("--order", order, "x").stderr
        scene.as_owner("broker", "order", "resume", order)
        assert "state is suspended" in scene.append("--order", order, "x").stderr
        scene.as_owner("broker", "state", "restore", order, "--from", scene.host / "out")
        assert scene.append("--order", order, "d").stdout == "abcd\n"


def test_a_killed_development_run_leaves_its_checkpoint(tmp_path):
    manifest = write_agent(tmp_path / "agent", files=FILES)
    run = "run", manifest, "--dev", "--mount", f"/state={tmp_path / 'out'}"
    assert enclave(*run, "--", *probe(APPENDS), "a").stdout == "a\n"
    done = enclave("unseal", tmp_path / "out", "--dev", "-o", tmp_path / "opened")
    assert (done.returncode, read_tree(tmp_path / "opened")) == (3, {"log": b"a"})
    again = enclave(*run, "--input", f"/state={tmp_path / 'out'}")
    assert "left no output" in again.stderr
