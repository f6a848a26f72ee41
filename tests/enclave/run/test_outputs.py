"""A result that cannot be delivered fails the run, and costs it none of its others."""

import io
import json
import os
import socket
import subprocess

import pytest

import enclave
from enclave.events import console
from tests.agents import probe, write_agent
from tests.support import ENCLAVE
from tests.support import enclave as command

slow = pytest.mark.slow
BOTH = "print('out', flush=True); print('err', file=sys.stderr); "


@pytest.fixture
def full():
    with open("/dev/full", "wb", buffering=0) as file:
        yield file


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    manifest = write_agent(folder / "agent", agent={"host_stdin": True})
    assert command("build", manifest, "--dev", "-o", folder / "a.bundle").returncode == 0
    return folder / "a.bundle"


@pytest.fixture
def run(bundle, tmp_path):
    def run(*words, code=BOTH, shell='exec "$@"', **streams):
        line = [*ENCLAVE, "run", bundle, "--dev", "--report", "r.json", *words, "--", *probe(code)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        done = subprocess.run(["sh", "-c", shell, "sh", *line], cwd=tmp_path, text=True, **streams)
        assert "Traceback" not in (done.stderr or "")
        report = tmp_path / "r.json"
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


def ending(done, report):
    assert done.returncode == report["exit_code"]
    return report["outcome"], report["code"], report["exit_code"], report["closed"]


@slow
def test_stdout_on_a_full_disk_fails_the_run(run, full):
    done, report = run(stdout=full)
    assert ending(done, report) == ("incomplete", "stdout-lost", 126, True)
    assert "stdout could not be written: No space left" in done.stderr
    assert ending(*run(stdout=full, code=f"{BOTH}exit(7)"))[2] == 7


@slow
def test_a_failing_stderr_loses_neither_report_nor_receipt(run, full, tmp_path):
    words = "-v", "--receipt", "receipt.json"
    done, report = run(*words, stderr=full)
    assert (done.stdout, ending(done, report)) == (
        "out\n",
        ("incomplete", "stderr-lost", 126, True),
    )
    assert command("verify", "receipt", tmp_path / "receipt.json", "--dev").returncode == 0
    assert ending(*run(*words, stderr=full, code="pass")) == ("exited", "", 0, True)


@slow
def test_a_closed_stderr_spills_into_no_other_file(run):
    done, report = run("-v", shell='exec "$@" 2>&-')
    assert (done.stdout, ending(done, report)) == ("out\n", ("exited", "", 0, True))


@slow
def test_a_receipt_that_cannot_be_written_leaves_a_true_report(run, full):
    done, report = run("--receipt", f"/dev/fd/{full.fileno()}", pass_fds=[full.fileno()])
    assert ending(done, report) == ("incomplete", "no-receipt", 126, True)
    assert (done.stdout, "No space left" in report["reason"]) == ("out\n", True)


@slow
def test_a_report_that_cannot_be_written_does_not_say_that_nothing_ran(run, full):
    done, _ = run("--report", f"/dev/fd/{full.fileno()}", pass_fds=[full.fileno()])
    assert (done.returncode, "incomplete: Cannot write" in done.stderr) == (126, True)


@slow
def test_report_and_receipt_go_down_a_pipe(run, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        done, _ = run("--report", fifo, "--receipt", "/dev/fd/1", code="pass")
        assert (json.load(reader)["outcome"], fifo.is_fifo()) == ("exited", True)
    assert "payload" in json.loads(done.stdout)


def test_no_result_takes_the_place_of_another_file_of_the_run(run, bundle):
    for words in (["--receipt", "./r.json"], ["--audit", "r.json"], ["--report", bundle]):
        done, report = run(*words)
        assert (done.returncode, "the same file as" in done.stderr, report) == (125, True, None)


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_any_commands_result_on_a_full_disk_fails_it(full, words):
    done = subprocess.run([*ENCLAVE, "ps", *words], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        "enclave: Cannot write to stdout: No space left on device.",
        "Make room, or send it elsewhere.",
    ]


class Failing:
    def __init__(self, error):
        self.error = error

    def write(self, _):
        raise self.error

    read = write


@pytest.mark.parametrize("error", [OSError(28, "No space left"), RuntimeError("a bug")])
async def test_what_a_sink_did_not_take_is_in_the_result(scene, error):
    code = "print('x' * 300_000); print('finished', file=sys.stderr)"
    result = await scene.run(code, stdout=Failing(error))
    assert (result.report.code, result.exit_code) == ("stdout-lost", 126)
    assert (result.stdout, result.stderr) == (b"x" * 300_000 + b"\n", b"finished\n")


async def test_a_reader_that_has_left_is_no_success(scene):
    report = (await scene.run(stdout=Failing(BrokenPipeError()))).report
    assert (report.code, bool(report.exit_code)) == ("stdout-lost", True)


async def test_an_audit_stream_that_was_lost_fails_the_run(scene, full):
    result = await scene.run(audit=full)
    assert (result.report.code, result.exit_code) == ("audit-lost", 126)
    assert result.stdout == b"the agent ran\n"


async def test_stdout_beyond_what_a_result_holds_fails_the_run(scene, monkeypatch):
    monkeypatch.setattr(console, "MAX_CAPTURED_BYTES", 3)
    result = await scene.run()
    assert (result.stdout, result.truncated, result.report.code) == (b"the", True, "stdout-lost")


async def test_a_sink_that_gives_no_count_gets_each_byte_once(scene):
    class Plain(list):
        write = list.append

        def flush(self):
            pass

    result = await scene.run(stdout=(sink := Plain()))
    assert (b"".join(sink), result.exit_code) == (b"the agent ran\n", 0)


async def test_a_text_file_is_refused_before_the_agent_runs(scene):
    with pytest.raises(enclave.BadInput, match="`stdout` is not a binary file"):
        await scene.run(stdout=io.StringIO())


@slow
async def test_stdin_that_breaks_off_does_not_pass_for_whole(bundle):
    async with enclave.Runner(dev=True) as runner:
        source = Failing(OSError(5, "Input/output error"))
        result = await runner.run(bundle, args=probe("sys.stdin.read()"), stdin=source)
    assert (result.report.code, result.exit_code) == ("stdin-lost", 126)


def test_a_non_blocking_stdin_that_is_empty_has_not_ended():
    class Slow(io.FileIO):
        def read(self, size):
            if (chunk := super().read(size)) is None:
                os.write(writer, b"late")
                os.close(writer)
            return chunk

    reader, writer = os.pipe2(os.O_NONBLOCK)
    stdin = console.Input()
    with Slow(reader) as source, open(stdin.theirs, "rb") as agents_end:
        stdin.feed(source)
        assert agents_end.read() == b"late"


@slow
async def test_an_upload_that_its_peer_never_took_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("enclave.services.gateway.server.DRAIN_SECONDS", 0.2)
    code = """
        import contextlib, socket
        peer = socket.create_connection(('upload.example', 80), timeout=0.5)
        with contextlib.suppress(TimeoutError):
            while True:
                peer.sendall(b'x' * 2**16)
    """
    manifest = write_agent(tmp_path / "a", code, network=[{"host": "upload.example", "port": 80}])
    built = await enclave.build(manifest, tmp_path / "a.bundle", dev=True)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        route = f"upload.example:80:127.0.0.1:{deaf.getsockname()[1]}"
        async with enclave.Runner(dev=True, connect_to=[route]) as runner:
            report = (await runner.run(built.path)).report
    assert (report.outcome, report.code, report.exit_code) == ("incomplete", "undelivered", 126)
