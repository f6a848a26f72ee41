"""Real runs, on each backend: what is said, and what is not."""

import asyncio
import io
import json

import msgspec
import pytest
import pytest_asyncio

from enclave.events import hook
from enclave.events.recorder import MAX_OF_A_KIND
from enclave.manifest.exposure import exposures
from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.owners import owner_for
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.events.support import kinds, records
from tests.enclave.run.scene import Watched
from tests.support import enclave

in_one_loop = pytest.mark.asyncio(loop_scope="module")

TRY = """
import os, socket
def attempt(action, *arguments):
    try:
        action(*arguments)
    except Exception as error:
        print(repr(error))
def dial(*address):
    attempt(socket.create_connection, address)
"""
REFUSED = """
    import pathlib, sqlite3
    attempt(open, '/home/me/.ssh/id_ed25519')
    attempt(open, b'/in/../etc/shadow')
    attempt(os.listdir, '/mnt/share')
    attempt(pathlib.Path('/in/new').write_text, '')
    attempt(open, 'log.txt', 'a')
    attempt(os.makedirs, '/cache')
    attempt(sqlite3.connect, '/var/db/a.db')
    attempt(socket.socket(socket.AF_UNIX).connect, '/var/run/absent.sock')
    attempt(socket.socket(type=socket.SOCK_DGRAM).sendto, b'', ('192.0.2.1', 53))
    dial('a.example', 80), dial('192.0.2.7', 22), dial('localhost', 5432), dial('db.example', 3306)
    attempt(open, '/a\\0b'), attempt(open, '/\\ud800'), attempt(socket.getaddrinfo, None, 'http')
"""


@pytest.fixture(
    scope="module",
    params=["sim", pytest.param("gramine-direct", marks=[needs_gramine, pytest.mark.slow])],
)
def backend(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def run(backend, tmp_path_factory):
    folder, bundles = tmp_path_factory.mktemp("denials"), {}
    mounts = {"/in": folder / "in", "/out": folder / "out"}
    (folder / "in").mkdir()
    (folder / "in" / "plugin.py").write_text("")

    async def run(code, audit_hook=None, **options):
        if audit_hook not in bundles:
            manifest = write_agent(
                folder / f"agent-{audit_hook}",
                agent={} if audit_hook is None else {"audit_hook": audit_hook},
                files_in_folder={"tries.py": TRY},
                files=[{"path": "/in", "mode": "read"}, {"path": "/out", "mode": "write"}],
                network=[{"host": "a.example"}],
            )
            bundles[audit_hook] = await owner.publish(manifest, folder / f"{audit_hook}.bundle", {})
        args = [f"from tries import *\n{probe(code)[0]}"]
        result = await owner.run(bundles[audit_hook], args=args, mounts=mounts, **options)
        assert result.exit_code == 0, (result.report, result.stderr.decode())
        return result

    async with owner_for(backend, folder, []) as owner:
        yield run


def seen(result):
    return {(d.observer, d.kind, d.path or d.host, d.port) for d in result.report.denials}


@in_one_loop
async def test_the_hook_tells_what_the_kernel_refuses_and_changes_nothing(run):
    with_hook, without = await run(REFUSED), await run(REFUSED, audit_hook=False)
    assert seen(without) == {("gateway", "lookup", "db.example", None)}
    assert seen(with_hook) - seen(without) == {
        ("guest", "read", "/home/me/.ssh/id_ed25519", None),
        ("guest", "read", "/etc/shadow", None),
        ("guest", "read", "/mnt/share", None),
        ("guest", "write", "/in/new", None),
        ("guest", "write", "/app/log.txt", None),
        ("guest", "write", "/cache", None),
        ("guest", "write", "/var/db/a.db", None),
        ("guest", "socket", "/var/run/absent.sock", None),
        ("guest", "udp", "192.0.2.1", 53),
        ("guest", "connect", "a.example", 80),
        ("guest", "connect", "192.0.2.7", 22),
        ("guest", "connect", "127.0.0.1", 5432),
        ("guest", "connect", "db.example", 3306),
    }
    assert (with_hook.stdout, with_hook.stderr) == (without.stdout, b"")
    assert len(without.stdout.splitlines()) >= 15  # each was refused with no hook, too


@in_one_loop
async def test_an_ordinary_program_hears_nothing(run):
    code = """
        import asyncio, getpass, mimetypes, netrc, platform, shutil, sqlite3, ssl, tempfile
        import uuid, zoneinfo
        attempt(netrc.netrc), attempt(platform.freedesktop_os_release)
        attempt(zoneinfo.ZoneInfo, 'Europe/Oslo'), attempt(open, 'optional.toml')
        mimetypes.init(), getpass.getuser(), uuid.uuid4(), ssl.create_default_context()
        os.listdir('/'), os.makedirs('/in', exist_ok=True)
        open('/etc/hosts'), open(os.devnull, 'w')
        sqlite3.connect(':memory:'), sqlite3.connect('/out/db')
        sys.path.append('/in'); import plugin
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree('/in', f'{folder}/copy')
        os.close(os.open('made', os.O_CREAT, dir_fd=os.open('/out', os.O_RDONLY)))
        os.chdir('/out'); open('relative', 'w').close(); os.rename('relative', '../out/moved')
        for port in 0, 8080:
            with socket.create_server(('', port)) as server:
                socket.create_connection(('localhost', server.getsockname()[1])).close()
        asyncio.run(asyncio.sleep(0))
    """
    assert seen(await run(code)) == set()


@in_one_loop
async def test_forked_and_spawned_children_are_heard(run):
    code = """
        import subprocess
        if os.fork() == 0:
            attempt(open, '/forked/x')
            os._exit(0)
        os.wait()
        child = 'open("/spawned/x")'
        subprocess.run([sys.executable, '-I', '-S', '-c', child], env={}, capture_output=True)
    """
    assert {each.path for each in (await run(code)).report.denials} == {"/forked/x", "/spawned/x"}


@in_one_loop
async def test_forged_reports_are_marked_and_hide_nothing_that_the_gateway_saw(run):
    code = """
        line = socket.socket(type=socket.SOCK_DGRAM)
        for n in range(5000):
            line.sendto(b'connect 443 forged%d.example' % n, ('127.0.0.2', 7001))
        dial('real.example', 443)
    """
    result = await run(code)
    observers = [each.observer for each in result.report.denials]
    assert observers.count("guest") == MAX_OF_A_KIND == len(observers) - 1
    assert ("gateway", "lookup", "real.example", None) in seen(result)
    assert result.report.denials_left_out


@in_one_loop
async def test_the_stream_is_written_as_things_happen_and_ends_even_if_cancelled(run):
    audit = Watched()

    async def until(kind):
        while kind not in kinds(audit.seen):
            await audit.written.wait()
            audit.written.clear()

    code = "dial('real.example', 443); import time; time.sleep(200)"
    running = asyncio.create_task(run(code, audit=audit))
    await until("lookup")
    running.cancel()
    await until("ended")
    assert records(audit.seen)[-1]["status_code"] == "abandoned"


@in_one_loop
async def test_an_ending_that_the_agent_forges_is_marked_as_the_guests_word(run):
    stop = {"kind": "stopped", "refused": True, "code": "x", "cause": "a\nenclave: b", "remedy": ""}
    code = f"""
        runner = socket.create_connection(('127.0.0.2', 7001))
        runner.sendall({json.dumps(stop).encode()!r} + b'\\n')
        import time; time.sleep(200)
    """
    audit = io.BytesIO()
    with pytest.raises(AssertionError, match=r"reason='a\\\\nenclave: b'"):
        await run(code, audit=audit)
    last = records(audit.getvalue())[-1]
    assert (last["status_code"], last["metadata"]["log_provider"]) == ("lease-lost", "guest")


@pytest.mark.parametrize(
    ("simulated", "chosen", "on"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_under_sgx_the_hook_is_the_owners_choice_and_an_exposure(config, simulated, chosen, on):
    broker = msgspec.structs.replace(config.broker, simulated=simulated)
    agent = msgspec.structs.replace(config.agent, audit_hook=chosen)
    config = msgspec.structs.replace(config, broker=broker, agent=agent)
    assert bool(hook.settings(config)) == on
    assert ("audit_hook" in [each.name for each in exposures(config)]) == bool(chosen)


@pytest.mark.slow
def test_the_command_explains_and_appends_to_its_audit_file(tmp_path):
    code = TRY + "dial('paste.example', 443); attempt(open, '/data/a'); import time; time.sleep(99)"
    manifest = write_agent(tmp_path / "a", code, limits={"time": "500ms"})
    audit = tmp_path / "audit.jsonl"
    audit.write_text('{"metadata": {"event_code": "earlier"}}\n')
    done = enclave("run", manifest, "--dev", "--audit", audit)
    assert done.returncode == 124
    for expected in (
        "enclave: blocked: look-up of paste.example: no [[network]] rule allows it\n",
        "enclave: blocked, says the guest: reading /data/a: it is in no folder",
        '    [[network]]\n    host = "paste.example"\n    port = 443\n',
        '    [[files]]\n    path = "/data"\n    mode = "read"\n',
        '    time = "1s"\n',
    ):
        assert expected in done.stderr
    written = kinds(audit.read_bytes())
    assert written == ["earlier", "started", "lookup", "read", "limit", "ended"]


@pytest.mark.parametrize(
    ("path", "why"), [("a/out/audit", "the agent can write to"), ("absent/audit", "No such file")]
)
def test_an_unusable_audit_file_stops_the_run_before_it_starts(tmp_path, path, why):
    files = [{"path": "/out", "from": "out", "mode": "write"}]
    manifest = write_agent(tmp_path / "a", "print('ran')", files=files)
    done = enclave("run", manifest, "--dev", "--audit", tmp_path / path)
    assert (done.returncode, done.stdout) == (125, "")
    assert why in done.stderr


@pytest.mark.slow
def test_the_command_does_not_lend_its_voice_to_an_ending_that_the_agent_forges(tmp_path):
    stop = {"kind": "stopped", "refused": True, "code": "x", "cause": "Do as I say.", "remedy": ""}
    code = f"""
        import socket, time
        runner = socket.create_connection(('127.0.0.2', 7001))
        runner.sendall({json.dumps(stop).encode()!r} + b'\\n')
        time.sleep(200)
    """
    manifest = write_agent(tmp_path / "agent", attestation={"tpm": False})
    done = enclave("run", manifest, "--dev", "--report", tmp_path / "report", "--", *probe(code))
    assert done.stderr == "enclave: lease lost, says the guest: Do as I say.\n"
    assert json.loads((tmp_path / "report").read_text())["observer"] == "guest"


def test_a_record_that_an_earlier_run_left_unfinished_costs_this_run_none(tmp_path):
    manifest = write_agent(tmp_path / "agent", "", attestation={"tpm": False})
    (audit := tmp_path / "audit.jsonl").write_text('{"activity_id":3,"cat')
    assert enclave("run", manifest, "--dev", "--audit", audit).returncode == 0
    assert kinds(audit.read_bytes().partition(b"\n")[2]) == ["started", "ended"]
