"""The fixture as the owner of a sealed agent, and on each backend."""

from pathlib import Path

import pytest

from attest.errors import BadInput
from enclave.contract.sealed import AGE
from enclave.testing import Simulator
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine

AGENT = """
    import os, sys
    from pathlib import Path
    notes = Path("/out/notes.txt")
    before = notes.read_text() if notes.exists() else ""
    notes.write_text(before + Path("/in/a/claim.txt").read_text().upper())
    print("private words", *sys.argv[1:])
    sys.exit("fail" in sys.argv)
"""
CLAIM = {"/in": {"a/claim.txt": "burst pipe"}}


@pytest.fixture
def manifest(tmp_path):
    folders = [
        {"path": "/in", "mode": "read", "sealed": True},
        {"path": "/out", "from": "out", "mode": "write", "sealed": True},
    ]
    agent = {"console": "sealed", "host_args": False}
    return write_agent(tmp_path / "agent", AGENT, agent=agent, files=folders)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sim", pytest.param("gramine-direct", marks=needs_gramine)])
def test_plain_in_and_plain_out_with_only_ciphertext_on_the_host(enclave_sim, manifest, backend):
    result = enclave_sim.run(manifest, backend=backend, inputs=CLAIM, job_args=["one"])
    assert (result.exit_code, result.report.backend) == (0, backend), result.stderr
    assert (result.outputs["/out"] / "notes.txt").read_text() == "BURST PIPE"
    assert result.stdout == b"private words one\n"
    assert Path(result.report.sealed_outputs["/out"]).read_bytes().startswith(AGE)
    assert not (manifest.parent / "out").exists()


@pytest.mark.slow
def test_a_failed_runs_output_opens_and_can_start_the_next(enclave_sim, manifest, tmp_path):
    first = enclave_sim.run(manifest, inputs=CLAIM, job_args=["fail"])
    assert first.exit_code == 1
    (tmp_path / "plain/a").mkdir(parents=True)
    (tmp_path / "plain/a/claim.txt").write_text(", again")
    mounts = {"/in": tmp_path / "plain", "/out": tmp_path / "host"}
    second = enclave_sim.run(manifest, inputs={"/out": first.outputs["/out"]}, mounts=mounts)
    assert (second.outputs["/out"] / "notes.txt").read_text() == "BURST PIPE, AGAIN"
    assert {file.read_bytes()[: len(AGE)] for file in mounts["/out"].iterdir()} == {AGE}


@pytest.mark.slow
def test_a_refused_host_leaves_no_output(enclave_sim, manifest):
    result = enclave_sim.run(manifest, inputs=CLAIM, fault="debug-enclave")
    assert (result.report.code, result.outputs, result.stdout) == ("debug-enclave", {}, b"")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "/in has no input"),
        ({"inputs": {"/data": {}}}, "no sealed folder at /data"),
        ({"inputs": {"/in": {"../x": ""}}}, "not in its folder"),
        ({"inputs": {"/in": "missing"}}, "not a folder"),
        ({"job_args": "one"}, "one string"),
        ({"backend": "gramine"}, "no backend 'gramine'"),
    ],
)
def test_slips_are_named(enclave_sim, manifest, options, cause):
    with pytest.raises(BadInput, match=cause):
        enclave_sim.run(manifest, **options)


def test_the_default_backend_is_the_one_that_runs(tmp_path, manifest):
    with pytest.raises(BadInput, match="no backend 'other'"):
        Simulator(tmp_path / "home", root=tmp_path, backend="other").run(manifest, inputs=CLAIM)
