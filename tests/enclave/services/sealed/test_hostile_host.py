"""An owner and a host that share no files, with the commands that users type."""

import json
import shutil

import pytest

from enclave.owner.keys import OwnerKey
from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.services.sealed.support import (
    archive_of,
    encrypted_for,
    entry,
    read_tree,
    write_tree,
)
from tests.support import enclave

pytestmark = pytest.mark.slow

AGENT = """
    from pathlib import Path
    print('the agent ran')
    with open('/out/log', 'a') as log:
        log.write(Path('/data/Zoe.txt').read_text())
    Path('/notes/note').write_text('a note')
"""
OUTPUTS = "--output", "/out", "--output", "/notes/"


class Scene(Deployment):
    def order(self, *words):
        return self.as_owner("broker", "job", "create", "probe", *words).strip()

    def attempt(self, *words):
        return enclave(*words, env={"ENCLAVE_HOME": self.owner / "state"}, cwd=self.owner)

    def run(self, job, data="in"):
        words = ["--broker", self.url, "--mount", f"/data={data}", "--report", "report.json"]
        words += ["--mount", "/out=out", "--mount", "/notes=out"]
        words += ["--job", job, "--receipt", f"{job}.json"] if job else []
        done = self.as_host("run", "agent.bundle", *words)
        return done, json.loads((self.host / "report.json").read_text())

    def output_of(self, job, name="out"):
        return self.host / "out" / f"{job}.{name}.age"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("sealed"))
    modes = {"/data": "read", "/out": "write", "/notes": "write"}
    files = [{"path": path, "mode": mode, "sealed": True} for path, mode in modes.items()]
    scene.publish(write_agent(scene.owner / "agent", AGENT, files=files), "agent.bundle")
    (scene.host / "in").mkdir()
    for day in ("monday", "tuesday"):
        scene.as_owner("seal", write_tree(scene.owner / day, {"Zoe.txt": day.encode()}))
        shutil.copy(scene.owner / f"{day}.age", scene.host / "in")
    with scene.serving() as scene.url:
        scene.enrol(scene.url)
        scene.first = scene.order("--input", "/data=monday.age", *OUTPUTS)
        assert succeed(scene.run(scene.first)[0]) == "the agent ran\n"
        yield scene


@pytest.fixture(scope="module")
def second(scene):
    seed = "--input", f"/out={scene.output_of(scene.first)}", "--from-job", scene.first
    job = scene.order("--input", "/data=tuesday.age", *seed, *OUTPUTS)
    succeed(scene.run(job)[0])
    return job


@pytest.fixture(scope="module")
def forged(scene):
    """By a host that has learnt the owner's public key."""
    owner = OwnerKey.load(scene.owner / "state/owner/age.key")
    label = {"key": "", "job": scene.first, "path": "/out"}
    path = scene.host / "forged.age"
    path.write_bytes(encrypted_for(owner, archive_of(label, entry("files/log", b"forged"))))
    return path


def test_new_inputs_and_a_seed_need_no_rebuild(scene, second, tmp_path):
    words = scene.host / "out", "--job", second, "-o", tmp_path / "opened"
    assert "Add --path" in scene.attempt("unseal", *words).stderr
    said = json.loads(scene.as_owner("unseal", *words, "--path", "/out", "--json"))
    assert (said["job"], said["ending"], said["simulated"]) == (second, "exited", True)
    assert read_tree(tmp_path / "opened") == {"log": b"mondaytuesday"}


def test_neither_host_nor_broker_holds_a_name_or_a_key(scene, second):
    files = [*scene.host.rglob("*.age"), *scene.host.glob("*.json"), *scene.broker.iterdir()]
    contents = [
        each.read_bytes() for each in [*files, scene.owner / "broker.log"] if each.is_file()
    ]
    assert not any(word in each for each in contents for word in (b"Zoe.txt", b"AGE-SECRET-KEY"))


@pytest.mark.parametrize("trick", ["altered", "truncated", "extended", "replayed", "forged"])
def test_no_agent_code_runs_on_any_input_but_the_jobs(scene, forged, trick):
    right = (scene.owner / "tuesday.age").read_bytes()
    (scene.host / "trick.age").write_bytes(
        {
            "altered": right[:-1] + bytes([right[-1] ^ 1]),
            "truncated": right[:-1],
            "extended": right + b"\0",
            "replayed": (scene.owner / "monday.age").read_bytes(),
            "forged": forged.read_bytes(),
        }[trick]
    )
    done, report = scene.run(scene.order("--input", "/data=tuesday.age", *OUTPUTS), "trick.age")
    assert (done.stdout, done.returncode, report["code"]) == ("", 126, "input-mismatch")


def test_a_run_needs_a_fresh_job_that_fits_the_manifest(scene):
    assert "runs only with a job" in scene.run(None)[0].stderr
    assert scene.run(scene.first)[1]["code"] == "job-used"
    done, report = scene.run(scene.order("--input", "/data=monday.age", "--output", "/out"))
    assert (done.stdout, report["code"]) == ("", "job-mismatch")
    assert "--input /data=FILE --output /notes --output /out" in report["remedy"]


def test_a_sealed_job_does_not_run_on_a_bundle_that_seals_nothing(scene):
    manifest = write_agent(scene.owner / "open", "print('ran')", agent={"name": "open"})
    bundle = scene.publish(manifest, "open.bundle")
    job = scene.as_owner("broker", "job", "create", "open", *OUTPUTS).strip()
    done = scene.as_host("run", bundle, "--broker", scene.url, "--job", job)
    assert (done.stdout, done.returncode) == ("", 126)
    assert "this bundle has none" in done.stderr


def test_unseal_takes_nothing_but_that_jobs_output(scene, second, forged, tmp_path):
    def attempt(file, receipt=second):
        words = "--receipt", scene.host / f"{receipt}.json", "--job", second, "--path", "/out"
        done = scene.attempt("unseal", file, "-o", tmp_path / "opened", *words, "--json")
        assert (tmp_path / "opened").exists() == (done.returncode == 0)
        return json.loads(done.stdout).get("code")

    right, cut = scene.output_of(second), scene.host / "cut"
    cut.write_bytes(right.read_bytes()[:-1])
    others = scene.output_of(scene.first), scene.output_of(second, "notes"), "monday.age"
    assert {attempt(file) for file in (cut, forged, *others)} == {"output-mismatch"}
    assert attempt(scene.output_of(scene.first), scene.first) == "job-mismatch"
    assert "can forge" in scene.attempt("unseal", right, "-o", tmp_path / "opened").stderr
    assert list(tmp_path.iterdir()) == []
    assert attempt(right) is None


def test_a_seed_must_be_the_named_jobs_output(scene, second, forged):
    def refusal(file, *words):
        done = scene.attempt("broker", "job", "create", "probe", "--input", f"/out={file}", *words)
        assert done.returncode
        return done.stderr

    assert "--from-job" in refusal(scene.output_of(scene.first))
    assert "No --input is an output" in refusal(scene.output_of(scene.first), "--from-job", second)
    assert "is not this run's output" in refusal(forged, "--from-job", scene.first)
    assert "No --input is an output" in refusal("monday.age", "--from-job", scene.first)


def test_seeds_cannot_be_swapped(scene, second):
    def attempt(out, notes, *sources):
        words = [f"--input=/out={out}", f"--input=/notes={notes}"]
        words += [f"--from-job={each}" for each in sources]
        return scene.attempt("broker", "job", "create", "probe", *words)

    first = scene.first
    out, notes = scene.output_of(first), scene.output_of(first, "notes")
    assert "--from-job PATH=ID" in attempt(notes, out, first).stderr
    assert "--from-job PATH=ID" in attempt(scene.output_of(second), notes, first, second).stderr
    assert "is not this run's output at /out" in attempt(notes, "monday.age", first).stderr
    both = f"/out={first}", f"/notes={first}"
    for files in (notes, out), (out, out), (out, "monday.age"), (scene.output_of(second), notes):
        assert "is not this run's output at" in attempt(*files, *both).stderr
    assert "has no --input" in attempt(out, notes, *both, f"/other={first}").stderr
    succeed(attempt(out, notes, *both))
    succeed(attempt(notes, out, f"/out={first}:/notes", f"/notes={first}:/out"))


def test_a_newcomers_round_trip_is_two_commands(tmp_path):
    files = [
        {"path": "/data", "from": "data", "mode": "read", "sealed": True},
        {"path": "/out", "from": "out", "mode": "write", "sealed": True},
    ]
    code = "import shutil; shutil.copy('/data/a', '/out/b'); raise SystemExit(3)"
    write_agent(tmp_path, code, files=files, files_in_folder={"data/a": "plain"})
    assert "/out is sealed in" in enclave("run", ".", "--dev", cwd=tmp_path).stderr
    done = enclave("unseal", "out", "-o", "results", "--dev", cwd=tmp_path)
    assert "exited with status 3, so its files may be unfinished" in done.stderr
    assert read_tree(tmp_path / "results") == {"b": b"plain"}
