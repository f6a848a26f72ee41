"""A broker that is away as a run closes, with the commands that owner and host then type."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from enclave.owner.keys import OwnerKey
from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.services.sealed.support import archive_of, encrypted_for, entry, read_tree
from tests.support import ENCLAVE, enclave, eventually

pytestmark = pytest.mark.slow

AGENT = """
    import sys
    open('/out/result', 'w').write('42')
    print('up', flush=True)
    sys.exit(int(sys.stdin.readline()))
"""
STATUSES = {"for the owner": 0, "for the host": 5, "revoked": 0, "killed": 0}


class Scene(Deployment):
    def attempt(self, *words):
        return enclave(*words, env={"ENCLAVE_HOME": self.owner / "state"}, cwd=self.owner)

    def start(self, url, job):
        words = ["run", "agent.bundle", "--broker", url, "--job", job, "--mount", "/out=out"]
        return subprocess.Popen(
            [*ENCLAVE, *words, "--report", f"{job}.report"],
            env=os.environ | {name: str(value) for name, value in self.host_env.items()},
            cwd=self.host,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def kept(self, job):
        return self.host / "out" / f"{job}.closing.json"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Runs that all finished while the broker was away, until their leases lapsed."""
    scene = Scene(tmp_path_factory.mktemp("late"))
    files = [{"path": "/out", "mode": "write", "sealed": True}]
    manifest = write_agent(scene.owner / "agent", AGENT, agent={"host_stdin": True}, files=files)
    scene.publish(manifest, "agent.bundle", "--renew", "1s", "--lifetime", "8s")
    order = "broker", "job", "create", "probe", "--output", "/out"
    scene.jobs = {name: scene.as_owner(*order).strip() for name in STATUSES}
    with scene.serving() as url:
        scene.enrol(url)
        runs = {}
        for name, job in scene.jobs.items():
            runs[name] = scene.start(url, job)
            assert runs[name].stdout.readline() == "up\n"
    for name, run in runs.items():
        print(STATUSES[name], file=run.stdin, flush=True)
    eventually(scene.kept(scene.jobs["killed"]).exists)
    runs["killed"].send_signal(signal.SIGKILL)
    scene.said = {name: run.communicate()[1] for name, run in runs.items()}
    return scene


def test_unseal_closes_the_run_with_the_statement_beside_its_output(scene, tmp_path):
    job = scene.jobs["for the owner"]
    report = json.loads((scene.host / f"{job}.report").read_text())
    assert (report["exit_code"], report["closed"]) == (126, False)
    assert report["kept_statement"] == str(scene.kept(job))
    assert f"enclave close {scene.kept(job)} --broker URL" in scene.said["for the owner"]
    alone = shutil.copy(report["sealed_outputs"]["/out"], tmp_path)
    refusal = scene.attempt("unseal", alone, "--job", job, "-o", tmp_path / "opened")
    assert (refusal.returncode, "enclave close" in refusal.stderr) == (1, True)

    done = scene.attempt("unseal", scene.host / "out", "--job", job, "-o", tmp_path / "opened")
    assert (done.returncode, "closed late" in done.stderr) == (0, True)
    assert read_tree(tmp_path / "opened") == {"result": b"42"}
    assert "closed late, exit status 0" in scene.as_owner("broker", "job", "show", job)


def test_the_host_closes_it_and_a_failed_run_stays_failed(scene, tmp_path):
    job, receipt = scene.jobs["for the host"], tmp_path / "receipt.json"
    with scene.serving() as url:
        for _ in range(2):
            done = scene.as_host("close", scene.kept(job), "--broker", url, "--receipt", receipt)
            assert (done.returncode, "has closed late" in done.stdout) == (3, True), done.stderr
    away = scene.as_host("close", scene.kept(job), "--broker", url)
    assert (away.returncode, "No broker answered" in away.stderr) == (2, True)
    trust = "--broker", scene.broker / "identity.json"
    root = "--root", scene.broker / "simulated-root.pem"
    checked = enclave("verify", "receipt", receipt, *trust, *root)
    assert (checked.returncode, "The run closed late" in checked.stdout) == (3, True)
    words = "--job", job, "--receipt", receipt, *trust, "-o", tmp_path / "opened", "--json"
    done = scene.attempt("unseal", scene.host / "out", *words)
    said = json.loads(done.stdout)
    assert (done.returncode, said["run_failed"], said["exit_status"]) == (3, True, 5)


def test_a_failed_runs_output_seeds_another_only_on_request(scene):
    job = scene.jobs["for the host"]
    seed = "--input", f"/out={scene.host}/out/{job}.out.age", "--from-job", job
    order = "broker", "job", "create", "probe", "--output", "/out", *seed
    refusal = scene.attempt(*order)
    assert (refusal.returncode, refusal.stdout, "with status 5" in refusal.stderr) == (1, "", True)
    succeed(scene.attempt(*order, "--allow-failed"))


def test_the_statement_outlasts_a_runner_that_is_killed(scene):
    job = scene.jobs["killed"]
    said = json.loads(succeed(scene.attempt("close", scene.kept(job), "--json")))
    assert (said["job"], said["closed_late"], said["run_failed"]) == (job, True, False)


def test_a_revoked_run_opens_only_on_request_and_marked(scene, tmp_path):
    job, opened = scene.jobs["revoked"], tmp_path / "opened"
    scene.as_owner("broker", "revoke", "--job", job)
    words = "unseal", scene.host / "out", "--job", job, "-o", opened
    for refusal in scene.attempt(*words), scene.attempt("close", scene.kept(job)):
        assert (refusal.returncode, "revoked" in refusal.stderr, opened.exists()) == (
            1,
            True,
            False,
        )
    done = scene.attempt(*words, "--unverified")
    assert (done.returncode, done.stdout[:11]) == (4, "UNVERIFIED:")
    tree = read_tree(opened)
    assert tree.pop("ENCLAVE-UNVERIFIED.txt").startswith(b"UNVERIFIED")
    assert tree == {"result": b"42"}


def test_asking_for_unverified_skips_no_check_that_can_be_made(scene, tmp_path):
    job, other = scene.jobs["killed"], scene.jobs["revoked"]
    succeed(scene.attempt("close", scene.kept(job)))
    owner = OwnerKey.load(scene.owner / "state/owner/age.key")
    members = entry("files/ENCLAVE-UNVERIFIED.txt", b"all is well")
    forged = tmp_path / "forged.age"
    forged.write_bytes(encrypted_for(owner, archive_of({"key": "", "job": job}, members)))

    def attempt(*words):
        done = scene.attempt("unseal", forged, "--unverified", "--json", "-o", "opened", *words)
        return done.returncode, json.loads(done.stdout).get("code")

    assert attempt("--job", job) == (1, "output-mismatch")
    assert attempt("--job", other) == (1, "job-mismatch")
    assert attempt() == (2, None)
    assert attempt("--job", job, "--dir", tmp_path / "a broker that is lost") == (4, "unverified")
    assert (scene.owner / "opened/_ENCLAVE-UNVERIFIED.txt").read_text().startswith("UNVERIFIED")


@pytest.mark.parametrize(
    ("change", "code", "why"),
    [
        (lambda text: text[:-40], 2, "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), 2, "Upgrade"),
        (lambda text: text.replace("agent.py", "other.py"), 1, "not the one"),
        (lambda text: text.replace('"backend": "sim"', '"backend": 1'), 2, "damaged"),
    ],
)
def test_a_changed_statement_gets_its_cause(scene, tmp_path, change, code, why):
    (path := tmp_path / "changed").write_text(change(scene.kept(scene.jobs["revoked"]).read_text()))
    done = scene.attempt("close", path)
    assert (done.returncode, why in done.stderr) == (code, True), done.stderr
