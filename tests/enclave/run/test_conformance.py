"""What an agent may rely on, whichever backend runs it."""

import asyncio
import os
import signal

import pytest
import pytest_asyncio

from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.owners import UNBOOTED_VM, owner_for
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.run.scene import Watched

pytestmark = pytest.mark.asyncio(loop_scope="module")

SECRETS = {"key": "value-in-a-variable", "pem": b"value\0in a file\n"}
START_UP = {"PYTHONFAULTHANDLER": "1", "PYTHONIOENCODING": "utf-8:replace"}
HELPER = "def double(number):\n    return 2 * number\n"


# Read at collection, before tests/conftest.py clears such variables. Without SGX these then fail.
if os.environ.get("ENCLAVE_TEST_SGX") == "1":
    BACKENDS = ["gramine-sgx"]
elif os.environ.get("ENCLAVE_TEST_VM") == "1":  # each run is a boot
    BACKENDS = ["vm"]
else:
    BACKENDS = ["sim", pytest.param("gramine-direct", marks=needs_gramine)]
    BACKENDS += [pytest.param(UNBOOTED_VM, marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def echo_port():
    async def echo(reader, writer):
        writer.write(await reader.read())
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def owner(backend, echo_port, tmp_path_factory):
    reroute = [f"echo.example:7:127.0.0.1:{echo_port}"]
    async with owner_for(backend, tmp_path_factory.mktemp("owner"), reroute) as owner:
        yield owner


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bundle(owner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    manifest = write_agent(
        folder / "agent",
        agent={"env": {"MODEL": "small", **START_UP}, "host_stdin": True},
        files_in_folder={"helper.py": HELPER, "data/fact.txt": "measured"},
        files=[
            {"path": "/data", "from": "data", "mode": "measured"},
            {"path": "/in", "mode": "read"},
            {"path": "/out", "mode": "write"},
        ],
        network=[{"host": "echo.example", "port": 7}],
        secrets=[{"name": "key", "env": "KEY"}, {"name": "pem", "file": "/run/secrets/pem"}],
        attestation=owner.attestation,
    )
    return await owner.publish(manifest, folder / "probe.bundle", SECRETS)


@pytest.fixture
def run(owner, bundle, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "note.txt").write_text("from the host")
    mounts = {"/in": tmp_path / "in", "/out": tmp_path / "out"}

    def run(code, *args, **options):
        return owner.run(bundle, args=[*probe(code), *args], mounts=mounts, **options)

    return run


@pytest.fixture
def run_alone(owner, tmp_path):
    """For an agent that needs a bundle of its own."""

    async def run_alone(code, **sections):
        manifest = write_agent(tmp_path / "a", code, attestation=owner.attestation, **sections)
        return await owner.run(await owner.publish(manifest, tmp_path / "b", {}))

    return run_alone


def printed(result):
    assert result.exit_code == 0, (result.report, result.stderr.decode())
    return result.stdout.decode().splitlines()


async def test_the_streams_stay_apart_and_the_exit_code_is_the_agents(run, backend):
    result = await run("print('out'); print('err', file=sys.stderr); sys.exit(7)")
    assert (result.stdout, result.stderr, result.exit_code) == (b"out\n", b"err\n", 7)
    report = result.report
    backend = "vm" if backend == UNBOOTED_VM else backend
    assert (report.outcome, report.backend, report.closed) == ("exited", backend, True)
    assert report.secrets_released == ("key", "pem")
    steps = "measured,launched,challenged,TPM quote,SGX quote,verified,secret released,ran"
    if backend == "gramine-sgx":
        steps = steps.replace("TPM quote,", "")
    if backend == "vm":
        steps = steps.replace("SGX quote", "VM evidence")
    assert [step.name for step in report.steps] == steps.split(",")
    assert report.simulated == ("SIMULATED" in report.protection) == (backend != "gramine-sgx")


@pytest.mark.parametrize("code", [124, 126, 137])
async def test_an_agent_that_exits_with_one_of_our_codes_is_told_from_us(run, code):
    report = (await run(f"sys.exit({code})")).report
    assert (report.exit_code, report.outcome) == (code, "exited")


async def test_an_exception_gives_its_traceback_and_code_1(run):
    result = await run("import helper; helper.double(None)")
    assert result.exit_code == 1
    assert b"return 2 * number" in result.stderr
    assert b"/enclave/" not in result.stderr


async def test_secrets_arguments_variables_and_stdin_arrive(run, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "1")
    code = """
        import os
        print(os.environ['KEY'].upper(), os.environ['MODEL'], 'OF_THE_HOST' in os.environ)
        pem = '/run/secrets/pem'
        print(open(pem, 'rb').read().upper(), oct(os.stat(pem).st_mode))
        print(sys.argv[1:], sys.stdin.read(), os.getcwd())
    """
    assert printed(await run(code, "two words", "é", stdin=b"typed")) == [
        "VALUE-IN-A-VARIABLE small False",
        r"b'VALUE\x00IN A FILE\n' 0o100600",
        "['two words', 'é'] typed /app",
    ]


async def test_the_agents_own_process_obeys_start_up_variables(run):
    result = await run("import faulthandler; print(faulthandler.is_enabled(), '\\ud800')")
    assert printed(result) == ["True ?"]


async def test_each_folder_keeps_its_mode(run, tmp_path):
    code = """
        print(open('/data/fact.txt').read(), open('/in/note.txt').read())
        for path in '/out/a', '/tmp/a', '/in/a', '/data/a', '/app/a', '/usr/a', '/a':
            try:
                with open(path, 'w') as file:
                    file.write('written')
                print(path)
            except OSError:
                pass
    """
    assert printed(await run(code)) == ["measured from the host", "/out/a", "/tmp/a"]
    assert (tmp_path / "out" / "a").read_text() == "written"


async def test_an_unlisted_file_is_not_there(run, tmp_path):
    (tmp_path / "private").write_text("of the host")
    code = "import os; print([os.path.exists(path) for path in sys.argv[1:]])"
    paths = [tmp_path / "private", "/in/../private", "/etc/shadow", "/dev/tpmrm0", "/in/note.txt"]
    assert printed(await run(code, *map(str, paths))) == ["[False, False, False, False, True]"]


async def test_a_listed_host_answers_and_an_unlisted_one_is_blocked(run):
    code = """
        import socket
        with socket.create_connection(('echo.example', 7)) as peer:
            peer.sendall(b'ping')
            peer.shutdown(socket.SHUT_WR)
            print(peer.recv(9).decode())
        try:
            socket.create_connection(('other.example', 7))
        except socket.gaierror:
            print('blocked')
    """
    result = await run(code)
    assert printed(result) == ["ping", "blocked"]
    assert {denial.host for denial in result.report.denials} == {"other.example"}


async def test_threads_asyncio_sqlite_and_subprocesses_work(run):
    code = """
        import asyncio, sqlite3, subprocess
        print(asyncio.run(asyncio.to_thread(sum, [1, 2])))
        with sqlite3.connect('/tmp/db') as db:
            db.execute('create table t as select 4 as n')
            print(*db.execute('select n from t').fetchone())
        child = 'import os, helper; print(helper.double(3), os.environ["KEY"])'
        subprocess.run(['python', '-c', child], check=True)
    """
    assert printed(await run(code)) == ["3", "4", "6 [secret key]"]


async def test_the_agents_folder_is_a_package_once_its_parent_is_on_the_path(run):
    code = "sys.path.insert(0, '/'); from app.helper import double; print(double(4))"
    assert printed(await run(code)) == ["8"]


async def test_a_shell_and_its_children_keep_their_streams_and_exit_codes(run):
    code = """
        import subprocess
        print(subprocess.run('echo out; echo err >&2; exit 3', shell=True).returncode)
        print('by name', file=open('/dev/stderr', 'w'), flush=True)
    """
    result = await run(code)
    assert (printed(result), result.stderr) == (["out", "3"], b"err\nby name\n")


@pytest.mark.slow
async def test_multiprocessing_works_with_each_way_of_starting(run_alone):
    code = """
        import multiprocessing
        if __name__ == '__main__':
            for method in 'fork', 'spawn', 'forkserver':
                context = multiprocessing.get_context(method)
                ours, theirs = context.Pipe()
                with context.Pool(1) as pool:
                    print(pool.map(abs, [-1, -2]))
                context.Process(target=theirs.send, args=[method]).start()
                print(ours.recv())
    """
    pool = "[1, 2]"
    assert printed(await run_alone(code)) == [pool, "fork", pool, "spawn", pool, "forkserver"]


@pytest.mark.parametrize(
    ("handler", "outcome", "exit_code"),
    [
        ("lambda *_: sys.exit(3)", "interrupted", 3),
        ("signal.SIG_DFL", "interrupted", 128 + signal.SIGTERM),
        ("signal.SIG_IGN", "killed", 137),
    ],
)
async def test_stopping_sends_sigterm_and_then_sigkill(run, handler, outcome, exit_code):
    output = Watched()
    code = f"import signal, time; signal.signal(15, {handler}); print('up'); time.sleep(100)"
    report = (await run(code, stdout=output, stop=output.written)).report
    assert (report.outcome, report.exit_code) == (outcome, exit_code)


async def test_without_host_stdin_no_process_has_a_terminal_to_read(run_alone):
    code = """
        import os
        try:
            open('/dev/tty')
        except OSError:
            print('no terminal', repr(open('/dev/stdin').read()), flush=True)
        os.system('true < /dev/tty || echo nor has a child')
    """
    assert printed(await run_alone(code)) == ["no terminal ''", "nor has a child"]


async def test_the_time_limit_ends_the_run(run_alone):
    report = (await run_alone("import time; time.sleep(100)", limits={"time": "1s"})).report
    assert (report.outcome, report.exit_code) == ("time-limit", 124)
