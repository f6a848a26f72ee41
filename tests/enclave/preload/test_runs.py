"""An agent with `preload` behaves the same cold and from a pool, on each backend."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest
import pytest_asyncio

import enclave
from attest.errors import BadInput
from enclave.bundle.compare import differences
from enclave.bundle.read import hash_bundle
from enclave.contract import layout
from enclave.contract.messages import Fingerprints
from enclave.jail.sampling import children_on_host
from enclave.manifest.description import describe_manifest
from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.owners import UNBOOTED_VM, owner_for
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.builder.support import write_wheel
from tests.enclave.run.conftest import deployment
from tests.enclave.run.scene import staged_scene
from tests.support import failing_accept, until

__all__ = ["deployment"]

pytestmark = pytest.mark.asyncio(loop_scope="module")

SECRETS = {"key": "value-in-a-variable", "pem": "value in a file"}
SDK = """
import os, sys, tempfile
exec(os.environ["AT_IMPORT"])

def client():
    from sdk import transport
"""
LOOKS_AROUND = """
seen = {"mode": os.environ["MODE"], "stdin": sys.stdin.read(), "args": sys.argv[1:2]}
seen["main"] = sys.modules["__main__"].__file__
seen["has"] = ["KEY" in os.environ, os.path.isfile("/run/secrets/pem")]
with tempfile.TemporaryFile() as scratch:
    scratch.write(b"under Gramine the supervisor serves this")
print("x" * 200_000)
print("from the import", file=sys.stderr)
"""
# It goes round Python's `socket`, as a native module would.
CONNECTS = """
import ctypes, socket, struct
address = [line.split()[0] for line in open("/etc/hosts") if "echo.example" in line][0]
with socket.socket() as raw:
    target = struct.pack("=H", socket.AF_INET) + (7).to_bytes(2) + socket.inet_aton(address)
    ctypes.CDLL(None).connect(raw.fileno(), target + bytes(8), 16)
    try:
        raw.recv(1)
    except ConnectionError:
        pass
"""
FORKS = """
wait, go = os.pipe()
if os.fork() == 0:
    os.close(go)
    os.read(wait, 1)
    print(open("/proc/self/limits").read().partition("Max file size")[2].split()[1], flush=True)
    os._exit(0)
"""
REPORTS = """
import json, os, ssl, sys
loaded = [name in sys.modules for name in ("sdk", "sdk.transport", "sdk.unused")]
import sdk
print(json.dumps({
    "loaded": loaded, **sdk.seen,
    "now": [sys.stdin.read(), sys.argv[1:], type(os.environ).__name__],
    "secrets": [len(os.environ["KEY"]), len(open("/run/secrets/pem").read())],
    "roots": ssl.create_default_context().cert_store_stats()["x509_ca"] > 100,
}))
"""
BACKENDS = [
    "sim",
    pytest.param("gramine-direct", marks=[needs_gramine, pytest.mark.slow]),
    pytest.param(UNBOOTED_VM, marks=pytest.mark.slow),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=BACKENDS)
async def owner(request, tmp_path_factory):
    reroute = ["echo.example:7:127.0.0.1:1"]
    async with owner_for(request.param, tmp_path_factory.mktemp("owner"), reroute) as owner:
        yield owner


def project(folder, at_import="", agent=None, files=None, **sections):
    modules = {"sdk/__init__.py": SDK, "sdk/transport.py": "", "sdk/unused.py": ""}
    write_wheel(folder / "wheels", "sdk", "1", modules)
    env = {"MODE": "small", "AT_IMPORT": at_import}
    return write_agent(
        folder / "agent",
        agent={"preload": ["sdk"], "env": env, "host_stdin": True, **(agent or {})},
        files_in_folder={"requirements.txt": "-f ../wheels\nsdk\n", **(files or {})},
        secrets=[{"name": "key", "env": "KEY"}, {"name": "pem", "file": "/run/secrets/pem"}],
        **sections,
    )


async def cold_and_pooled(owner, manifest, **options):
    bundle = await owner.publish(manifest, manifest.parent.with_name("a.bundle"), SECRETS)
    cold = await owner.run(bundle, **options)
    async with owner._runner.pool(bundle, size=1) as pool:
        await pool.ready()
        [waiting] = owner._runner.runs()
        before_its_order = [step.name for step in waiting._progress.steps]
        assert not {"challenged", "verified"} & set(before_its_order)
        assert "preloaded" in before_its_order or owner._runner._vm  # a VM tells of none till then
        return cold, await pool.run(secrets=SECRETS, **options)


async def test_imports_see_the_settings_and_nothing_of_the_run(owner, tmp_path):
    manifest = project(tmp_path, LOOKS_AROUND, {"args": probe(REPORTS)})
    for result in await cold_and_pooled(owner, manifest, args=["late"], stdin=b"typed"):
        assert (result.exit_code, result.stderr) == (0, b"from the import\n"), result.report
        printed, report = result.stdout.splitlines()
        assert printed == b"x" * 200_000
        assert json.loads(report) == {
            "loaded": [True, True, False],
            "mode": "small",
            "stdin": "",
            "args": probe(REPORTS),
            "main": "/app/agent.py",
            "has": [True, True],
            "now": ["typed", ["late"], "_Environ"],
            "secrets": [len(value) for value in SECRETS.values()],
            "roots": True,
        }


async def test_a_failed_import_starts_nothing_and_gets_no_secret(owner, tmp_path):
    manifest = project(tmp_path, "print('so far'); os.environ['KEY']")
    for result in await cold_and_pooled(owner, manifest, args=probe("print('ran')")):
        report = result.report
        assert (report.outcome, report.code) == ("not-started", "preload-failed")
        assert report.reason == (
            "Preloading sdk failed: the module sdk read KEY, which holds a secret."
        )
        assert (result.stdout, report.secrets_released) == (b"so far\n", ())


@pytest.mark.slow
async def test_a_failed_import_leaves_a_cold_runs_job_open(deployment, tmp_path, monkeypatch):
    """The import fails late, and no secret's file makes the run wait for it."""
    write_wheel(tmp_path / "wheels", "sdk", "1", {"sdk.py": "import time; time.sleep(1); typo"})
    files = {"requirements.txt": "-f ../wheels\nsdk\n"}
    manifest = write_agent(tmp_path / "agent", agent={"preload": ["sdk"]}, files_in_folder=files)
    identity = deployment.broker / "identity.json"
    built = await enclave.build(manifest, tmp_path / "a.bundle", broker=identity)
    monkeypatch.setenv("ENCLAVE_HOME", str(deployment.host_env["ENCLAVE_HOME"]))
    async with staged_scene(deployment) as scene:
        await scene.amend_grant(measurements=(built.measurement,))
        job = await scene.broker.create_job("probe")
        report = (await scene.runner.run(built.path, job=job.id)).report
        assert (report.code, (await scene.broker.job(job.id)).state) == ("preload-failed", "open")


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_a_rehearsal_outlasts_a_failed_accept(owner, tmp_path, monkeypatch):
    manifest = project(tmp_path, agent={"backend": "gramine-sgx"})
    bundle = await owner.publish(manifest, tmp_path / "a.bundle", SECRETS)
    failures = failing_accept(monkeypatch, errno.EMFILE, at=layout.REHEARSAL_ADDRESS)
    assert ((await owner.run(bundle, args=probe(""))).exit_code, failures) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
@pytest.mark.parametrize(
    ("at_import", "why"),
    [
        ("import time; time.sleep(60)", "it had not finished after 3 s"),
        ("os._exit(0)", "it ended the process"),
        ("while True: print('x' * 9999)", "it printed more than 1,048,576 bytes"),
        ("import settings", "the module sdk loaded /app/settings.py, which is the project's own"),
    ],
)
async def test_an_import_that_goes_wrong_is_named(owner, tmp_path, at_import, why):
    files = {"settings.py": "print('own code ran')"}
    manifest = project(tmp_path, at_import, files=files, limits={"time": "3s"})
    bundle = await owner.publish(manifest, tmp_path / "a.bundle", SECRETS)
    async with owner._runner.pool(bundle, size=1) as pool:
        await pool.ready()
        result = await pool.run(secrets=SECRETS)
    assert f"Preloading sdk failed: {why}" in result.report.reason
    assert b"own code ran" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_a_module_that_looked_at_the_arguments_stops_a_run_that_adds_one(owner, tmp_path):
    manifest = project(tmp_path, "DEBUG = '--debug' in sys.argv", {"args": probe("")})
    for result in await cold_and_pooled(owner, manifest, args=["--debug"]):
        assert result.report.reason == (
            "Preloading sdk failed: the module sdk read sys.argv, and this run adds arguments."
        )
    assert (await owner.run(tmp_path / "a.bundle", args=["other"])).exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_the_cap_on_a_file_reaches_a_process_that_an_import_started(owner, tmp_path):
    files = {"resource.py": "raise SystemExit('the guest took this for the standard one')"}
    manifest = project(tmp_path, FORKS, files=files, limits={"disk": "8MiB"})
    code = "import os, sdk; os.close(sdk.go); os.wait()"
    for result in await cold_and_pooled(owner, manifest, args=probe(code)):
        assert (result.exit_code, result.stdout) == (0, b"8388608\n"), result.report


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_a_process_that_ended_while_it_waited_is_no_finished_run(owner, tmp_path):
    at_import = "import signal; signal.signal(signal.SIGHUP, lambda *_: os._exit(0))"
    bundle = await owner.publish(project(tmp_path, at_import), tmp_path / "a.bundle", SECRETS)
    async with owner._runner.pool(bundle, size=1) as pool:
        await pool.ready()
        [child] = children_on_host(pool._idle[0].instance.run.jail.pid)
        os.kill(child, signal.SIGHUP)
        await until(lambda: "zombie" in Path(f"/proc/{child}/status").read_text())
        report = (await pool.run(secrets=SECRETS)).report
    assert report.reason == "Preloading sdk failed: it ended the process."
    assert report.secrets_released == ()


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_two_sources_of_fingerprints_end_the_run(owner, tmp_path):
    """Whoever gives the first could hide any name in the denials."""
    bundle = await owner.publish(project(tmp_path), tmp_path / "a.bundle", SECRETS)
    other = Fingerprints(secret="key", salt=bytes(16), length=8, digests=b"", unusual=False)
    async with owner._runner.pool(bundle, size=1) as pool:
        await pool.ready()
        pool._idle[0].instance.run.recorder.masker.add(other, agent_runs=False)
        report = (await pool.run(secrets=SECRETS, args=probe(""))).report
    assert (report.outcome, report.code) == ("not-started", "bad-fingerprints")


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_the_gateway_is_shut_until_the_agent_starts(owner, tmp_path):
    manifest = project(tmp_path, CONNECTS, network=[{"host": "echo.example", "port": 7}])
    for result in await cold_and_pooled(owner, manifest, args=probe("")):
        [denial] = result.report.denials
        assert (denial.host, denial.reason) == ("echo.example", "the run has not started")


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["sim"], indirect=True)
async def test_a_rehearsal_of_gramine_sees_the_imports(owner, tmp_path):
    at_import = "import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
    manifest = project(tmp_path, at_import, {"backend": "gramine-sgx"})
    for result in await cold_and_pooled(owner, manifest, args=probe("")):
        assert result.report.code == "preload-failed"
        refused = [each.name for each in result.report.differences if each.how == "refused"]
        assert refused == ["unix_datagram"]


@pytest.mark.parametrize(
    ("name", "why"),
    [("agent", "the project's own code"), ("own.part", "the project's own"), ("skd", "`sdk`?")],
)
async def test_the_build_takes_only_packages(tmp_path, name, why):
    manifest = project(tmp_path, agent={"preload": [name]}, files={"own/part.py": ""})
    with pytest.raises(BadInput) as refusal:
        await enclave.build(manifest, tmp_path / "a.bundle", dev=True)
    assert why in f"{refusal.value.cause} {refusal.value.remedy}"


@pytest.mark.slow
async def test_the_list_is_measured_and_shown(tmp_path):
    bundles = []
    for names in ([], ["sdk"]):
        manifest = project(tmp_path, agent={"preload": names})
        built = await enclave.build(manifest, tmp_path / f"{len(names)}.bundle", dev=True)
        assert describe_manifest(built.config)["Preloads"] == names
        bundles.append(hash_bundle(built.path))
    first = differences(*bundles)[0]
    assert (first.name, first.before, first.after) == ("agent.preload", None, '["sdk"]')
