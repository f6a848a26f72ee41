"""When `sim` rehearses for Gramine, and what it then says. None of this needs Gramine."""

import errno
import json

import pytest

import enclave
from attest.errors import BadInput, Unavailable
from enclave.backends import plan_launch
from enclave.bundle.stage import stage
from enclave.guest.shim.differences import DIFFERENCES
from enclave.services.rehearsal import tracing
from enclave.services.rehearsal.service import ENFORCED
from enclave.testing import GramineWarning
from tests import support
from tests.agents import write_agent
from tests.enclave.backends.gramine.owners import HardwareDeployment
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.services.rehearsal.cases import REFUSED, WITH_EDMM, write_sample

slow = pytest.mark.slow
FOR_GRAMINE = {"backend": "gramine-sgx"}
SWALLOWS = """
import socket
try:
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    print("made")
except OSError:
    print("refused")
"""
MESSAGE = DIFFERENCES["unix_datagram"].message


async def run(folder, code, *, gramine=False, advise=False, **sections):
    manifest = write_agent(folder / "agent", code, **sections)
    await enclave.build(manifest, folder / "bundle", dev=True, gramine=gramine)
    async with enclave.Runner(dev=True, backend="sim", advise=advise) as runner:
        return await runner.run(folder / "bundle")


async def test_every_difference_is_enforced_or_announced(tmp_path):
    result = await run(tmp_path, SWALLOWS, agent=FOR_GRAMINE)
    assert (result.exit_code, result.stdout, result.report.rehearsed) == (0, b"refused\n", True)
    said = {each.name: each for each in result.report.differences}
    assert said["unix_datagram"].how == "refused"
    assert str(said["unix_datagram"]) == f"socket in /usr/bin/python3: {MESSAGE}"

    # A row counts as enforced only if the differential test has an agent that it fails.
    proven = {case.row for case in (*REFUSED.values(), WITH_EDMM)}
    assert ENFORCED - proven == set()
    announced = {name for name, each in said.items() if each.message == DIFFERENCES[name].message}
    assert DIFFERENCES.keys() - ENFORCED - announced == set()
    # What fails aloud must fail here too, unless only a hostile host can cause it.
    assert {name for name, row in DIFFERENCES.items() if row.error} - ENFORCED == {"lost_child"}


@slow
@pytest.mark.parametrize(
    ("options", "rehearsed"),
    [
        ({"limits": {"enclave_size": "256MiB"}}, True),
        ({"attestation": {"svn": 2}}, True),
        pytest.param({"gramine": True}, True, marks=needs_gramine),
        ({"agent": {"backend": "sim"}, "limits": {"edmm": True}, "advise": True}, False),
        ({}, False),
    ],
)
async def test_what_shows_that_an_agent_is_meant_for_gramine(tmp_path, options, rehearsed):
    code = SWALLOWS + "print('TracerPid:\\t0' in open('/proc/self/status').read())"
    result = await run(tmp_path, code, **options)
    assert result.stdout.split()[0] == (b"refused" if rehearsed else b"made")
    assert (result.report.rehearsed, bool(result.report.differences)) == (rehearsed, rehearsed)


@slow
async def test_an_ordinary_launch_has_nothing_of_a_rehearsal(tmp_path):
    await enclave.build(write_agent(tmp_path / "agent"), tmp_path / "bundle", dev=True)
    with stage(tmp_path / "bundle") as staged:
        launch = plan_launch(staged, "sim")
    assert (launch.services, launch.enclaves) == ((), None)


@slow
def test_the_command_names_gramine_the_call_and_the_remedy(tmp_path):
    manifest, report = write_sample(tmp_path / "agent"), tmp_path / "report"
    options = ("--dev", "--mount", f"/out={tmp_path}/out", "--report", report)
    done = support.enclave("run", manifest, *options, "--", "subprocess.call('/app/watcher')")
    assert done.returncode == 0, done.stderr
    assert f"warning: /app/static: {DIFFERENCES['static_program'].message}" in done.stderr
    assert f"refused: inotify_init in /app/watcher: {DIFFERENCES['inotify'].message}" in done.stderr
    assert "host_times" in done.stderr.partition("rehearsed for Gramine")[2]
    [found] = (e for e in json.loads(report.read_text())["differences"] if e["name"] == "inotify")
    assert found["how"] == "refused"


@slow
def test_an_agent_that_names_no_backend_is_told_and_not_stopped(tmp_path):
    manifest = write_sample(tmp_path / "agent", backend=None)
    words = ("run", manifest, "--dev", "--mount", f"/out={tmp_path}/out", "--")
    code = "import helper; helper.call('watch'); helper.publish('/out/b'); time.process_time()"
    done = support.enclave(*words, code)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    told = [line for line in done.stderr.splitlines() if "would " in line and "Under" in line]
    assert [line.split()[5] for line in told] == ["symlink", "inotify_init1"]
    assert 'backend = "gramine-sgx"' in done.stderr
    (manifest.parent / "static").unlink()
    assert "Gramine" not in support.enclave(*words, "os.system(':')").stderr


@slow
@pytest.mark.parametrize(("agent", "printed"), [(FOR_GRAMINE, b"refused\n"), ({}, b"made\n")])
def test_the_fixture_warns_of_a_swallowed_error(enclave_sim, tmp_path, agent, printed):
    with pytest.warns(GramineWarning, match="socket in .*Under Gramine.*SOCK_STREAM"):
        result = enclave_sim.run(write_agent(tmp_path, SWALLOWS, agent=agent))
    assert (result.exit_code, result.stdout) == (0, printed)


@slow
async def test_a_clean_room_is_rehearsed_too(tmp_path):
    code = f"import enclave_agent\nprint(enclave_agent.run_code({SWALLOWS!r}).stdout)"
    result = await run(tmp_path, code, agent=FOR_GRAMINE, exec={})
    assert result.stdout.strip() == b"refused", result.stderr
    assert MESSAGE in [each.message for each in result.report.differences]


@slow
async def test_a_name_that_the_agent_chose_is_not_reported(tmp_path):
    manifest = write_sample(tmp_path / "agent")
    await enclave.build(manifest, tmp_path / "bundle", dev=True)
    code = "import shutil; subprocess.run(shutil.copy('static', '/tmp/hunter2'))"
    async with enclave.Runner(dev=True) as runner:
        result = await runner.run(
            tmp_path / "bundle", args=[code], mounts={"/out": tmp_path / "out"}
        )
    assert result.stdout == b"EPERM\n"
    assert b"hunter2" not in result.report.to_json()


@slow
async def test_tracing_lets_through_no_call_that_the_jail_refuses(tmp_path):
    """The kernel obeys the strictest filter, even if the agent's own hands a call to the tracer."""
    code = """
        import ctypes, errno, os, struct
        libc = ctypes.CDLL(None, use_errno=True)
        def outcome(*call):
            return errno.errorcode[ctypes.get_errno()] if libc.syscall(*call) < 0 else "ok"
        steps = (0x20, 0, 0, 0), (0x15, 0, 1, 272), (6, 0, 0, 0x7FF00000), (6, 0, 0, 0x7FFF0000)
        code = ctypes.create_string_buffer(b"".join(struct.pack("<HBBI", *s) for s in steps))
        PRCTL, UNSHARE, OPEN = 157, 272, 2
        print(outcome(PRCTL, 22, 2, struct.pack("<H6xQ", 4, ctypes.addressof(code))))
        print(outcome(UNSHARE, 0), outcome(OPEN, b"/tmp/file", os.O_CREAT, 0o4755))
    """
    advised = await run(tmp_path, code, advise=True)
    rehearsed = await run(tmp_path, code, agent=FOR_GRAMINE)
    assert advised.stdout == b"ok\nEPERM ENOSYS\n", advised.stderr
    assert rehearsed.stdout == b"ENOSYS\nEPERM ENOSYS\n", rehearsed.stderr


@slow
async def test_signals_interrupt_no_call_and_job_control_works(tmp_path):
    code = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(30):
            os.waitpid(os.fork() or os._exit(0), 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGSTOP), os._exit(3)
        print(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]))
        os.kill(child, signal.SIGCONT)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    result = await run(tmp_path, code, agent=FOR_GRAMINE)
    assert result.stdout == b"True\n3\n", result.stderr


@slow
async def test_without_ptrace_a_rehearsal_is_refused_and_advice_is_left_out(tmp_path, monkeypatch):
    def forbidden(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(tracing, "_ptrace", forbidden)
    with pytest.raises(Unavailable, match="needs ptrace"):
        await run(tmp_path, SWALLOWS, agent=FOR_GRAMINE)
    assert (await run(tmp_path, SWALLOWS, advise=True)).stdout == b"made\n"


@slow
async def test_limits_that_leave_no_room_for_enclaves(tmp_path):
    limits = {"memory": "200MiB"}
    with pytest.raises(BadInput, match=r"Under Gramine a run .* do not fit"):
        await run(tmp_path, "", agent=FOR_GRAMINE, limits=limits)
    [found] = (await run(tmp_path, "", advise=True, limits=limits)).report.differences
    assert (found.how, "do not fit" in found.message) == ("would-fail", True)


@slow
async def test_the_build_warns_of_names_in_the_agents_own_code(tmp_path):
    code = "import socket, time\nsocket.send_fds\ntime.process_time\n"
    counts = []
    for agent in (FOR_GRAMINE, {}, {"backend": "sim"}):
        manifest = write_agent(tmp_path / "agent", code, agent=agent)
        counts.append(len((await enclave.build(manifest, tmp_path / "b", dev=True)).warnings))
    assert counts == [2, 1, 0]


@slow
@needs_gramine
def test_for_a_hardware_broker_the_manifest_implies_gramine(tmp_path):
    identity = HardwareDeployment(tmp_path).broker / "identity.json"
    manifest = write_agent(tmp_path / "agent", agent=FOR_GRAMINE)
    done = support.enclave("build", manifest, "-o", tmp_path / "b", "--broker", identity)
    assert "(MRENCLAVE)" in done.stdout, done.stderr
