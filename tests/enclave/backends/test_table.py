"""One class and one row of the table make a backend that every command can use."""

import json
import os
import subprocess
import sys

import pytest

from enclave.bundle.read import hash_bundle
from tests.agents import write_agent
from tests.enclave.backends import third
from tests.support import REPOSITORY

WITH_ROOM = {"attestation": {"tpm": False}, "exec": {"time": "20s"}}


def with_third(*words, device=True):
    return subprocess.run(
        [sys.executable, "-m", third.__name__, *map(str, words)],
        env={**os.environ, **({"THIRD_DEVICE": "1"} if device else {})},
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )


def output_of(*words):
    done = with_third(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("third")
    manifest = write_agent(folder / "agent", **WITH_ROOM)
    words = ["-o", folder / "a.bundle", "--dev", "--backend", "third", "--json"]
    return json.loads(output_of("build", manifest, *words))


def test_it_packages_and_measures_a_bundle_and_its_room(built):
    bundle = hash_bundle(built["bundle"])
    assert built["measurement"] == third.measure(bundle.entries).value != bundle.digest
    assert bundle.holds(f"/enclave/room{third.FIRMWARE}")
    assert {"type": "firmware", "bom-ref": "third", "name": "third"} in json.loads(bundle.sbom)[
        "components"
    ]
    shown = output_of("inspect", built["bundle"]).splitlines()
    assert {f"Measurement  {built['measurement']}", f"Firmware     {third.FIRMWARE}"} <= set(shown)
    assert built["measurement"] in output_of("diff", built["bundle"], built["bundle"])


def test_its_checks_reach_doctor_and_stop_a_run(built):
    assert "The third backend\n  ok  third device" in with_third("doctor").stdout
    done = with_third("run", built["bundle"], "--dev", "--", "print('ran')", device=False)
    assert (done.returncode, done.stdout) == (125, "")
    assert "The third device is missing" in done.stderr


@pytest.mark.parametrize(("options", "backend"), [([], "third"), (["--backend", "sim"], "sim")])
def test_its_bundle_runs_with_one_measurement_on_any_backend(built, tmp_path, options, backend):
    words = [built["bundle"], "--dev", *options, "--report", tmp_path / "report"]
    assert (
        output_of("run", *words, "--", f"print(open({third.FIRMWARE!r}).read())") == "version 3\n"
    )
    report = json.loads((tmp_path / "report").read_text())
    assert (report["backend"], report["measurement"]) == (backend, built["measurement"])
    assert (report["protection"] == "a third kind") == (backend == "third")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["--backend", "fourth"],
            "Choose from: sim, gramine-direct, gramine-sgx, vm, vm-snp, vm-tdx, third.",
        ),
        (["--backend", "third", "--gramine"], "packaged for one backend"),
        (["--backend", "third", "--signing-key", "key"], "Only an enclave for Gramine is signed"),
        (["--signing-request", "request"], "Only an enclave for Gramine is signed"),
    ],
)
def test_a_build_refuses_options_that_choose_no_one_backend(tmp_path, options, cause):
    done = with_third("build", write_agent(tmp_path), "-o", tmp_path / "b", "--dev", *options)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_a_run_on_sim_loads_none_of_gramines_code(tmp_path):
    manifest = write_agent(tmp_path / "agent", **WITH_ROOM)
    code = "import sys, enclave.cli.main as cli; print(cli.main(), *sys.modules)"
    build = ["build", manifest, "-o", tmp_path / "b", "--dev"]
    for words in (build, ["run", tmp_path / "b", "--dev", "--", "pass"]):
        said = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
        status, *modules = said.splitlines()[-1].split()
        assert (status, "enclave.backends.sim" in modules) == ("0", True)
        assert [name for name in modules if "gramine" in name] == []
