"""However an agent ends, its receipt says so, and its code and signals are plain Python's."""

import textwrap

import msgspec
import pytest
import pytest_asyncio

from attest.receipts import open_receipt
from enclave.bundle.read import read_bundle
from tests.agents import probe, write_agent
from tests.gramine.owners import owner_for
from tests.run.scene import Watched
from tests.run.test_conformance import backend

__all__ = ["backend"]

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

# The guest's modules are hidden, but not gone.
PRELUDE = """
import atexit, gc, os, signal, threading, time
gc.unfreeze()
[at_end] = [each for each in gc.get_objects() if type(each).__name__ == 'function'
            and (each.__module__, each.__name__) == ('enclave.guest.closing', 'at_end')]
"""
# Not `print`: SIGTERM can find the agent in the middle of one, with its lock held.
WITH_HOOK = "at_end(lambda: os.write(1, b'hook\\n') and None)\n"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def owner(backend, tmp_path_factory):
    async with owner_for(backend, tmp_path_factory.mktemp("owner"), []) as owner:
        yield owner


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def run(owner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    manifest = write_agent(folder / "agent", attestation=owner.attestation)
    bundle = await owner.publish(manifest, folder / "probe.bundle", {})
    identity = read_bundle(bundle).config.broker

    async def run(code, *, stopped=False, receipt=True):
        output = Watched()
        options = {"stdout": output, "stop": output.written} if stopped else {}
        args = probe(PRELUDE + textwrap.dedent(code))
        result = await owner.run(bundle, args=args, receipt=receipt, **options)
        if stopped:
            result = msgspec.structs.replace(result, stdout=bytes(output.seen))
        return result, result.receipt and open_receipt(result.receipt, identity).asserted

    return run


@pytest.mark.parametrize(
    ("code", "ending", "status"),
    [
        ("pass", "exited", 0),
        ("sys.exit(259)", "exited", 3),
        ("sys.exit('why')", "exited", 1),
        ("1 / 0", "raised", 1),
        ("raise KeyboardInterrupt", "raised", 130),
        ("os.kill(os.getpid(), 15); time.sleep(100)", "terminated", 143),
        ("atexit._run_exitfuncs(); sys.exit(4)", "exited", 4),
    ],
)
async def test_the_statement_has_the_status_that_the_process_has(run, code, ending, status):
    result, said = await run(WITH_HOOK + code)
    assert (result.report.outcome, result.exit_code, result.report.closed) == ("exited", status, 1)
    assert (said.ending, said.exit_status, result.stdout) == (ending, status, b"hook\n")
    assert b"/enclave/" not in result.stderr


async def test_the_end_comes_after_the_agents_threads_handlers_and_open_files(run):
    result, _ = await run("""
        at_end(lambda: print('hook', open('/tmp/left-open').read()))
        left_open = open('/tmp/left-open', 'w')
        gc.freeze()
        atexit.register(left_open.write, 'handler')
        threading.Timer(0.1, left_open.write, ['thread ']).start()
    """)
    assert (result.exit_code, result.stdout) == (0, b"hook thread handler\n")


async def test_children_neither_close_the_run_nor_outlive_sigterm(run):
    result, said = await run("""
        at_end(lambda: print('hook'))
        if not os.fork():
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        for _ in range(3):
            if not (child := os.fork()):
                time.sleep(100)
            os.kill(child, 15)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert result.stdout.split() == [b"5", b"-15", b"-15", b"-15", b"hook"], result.stderr
    assert (said.ending, said.exit_status) == ("exited", 0)


@pytest.mark.parametrize(
    ("code", "ending", "status"),
    [
        ("assert signal.getsignal(15) is signal.SIG_DFL; up(); time.sleep(100)", "terminated", 143),
        (
            "import hashlib; threading.Timer(0.2, up).start()\n"
            "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
            "terminated",
            143,
        ),
        (
            "assert signal.signal(15, lambda *_: sys.exit(3)) is signal.SIG_DFL\n"
            "up(); time.sleep(100)",
            "exited",
            3,
        ),
        (
            "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), "
            "signal.raise_signal(15))); up(); time.sleep(100)",
            "terminated",
            143,
        ),
        (
            "import asyncio\n"
            "async def main():\n"
            "    asyncio.get_running_loop().add_signal_handler(15, (done := asyncio.Event()).set)\n"
            "    up(); await done.wait()\n"
            "asyncio.run(main())",
            "exited",
            0,
        ),
    ],
    ids=["default", "in native code", "own handler", "raised again", "asyncio"],
)
async def test_sigterm_closes_the_run(run, code, ending, status):
    result, said = await run(f"up = lambda: print('up')\n{WITH_HOOK}{code}", stopped=True)
    report = result.report
    assert (report.outcome, report.exit_code) == ("interrupted", status), report.reason
    assert (said.ending, said.exit_status, result.stdout[-5:]) == (ending, status, b"hook\n")


async def test_native_code_that_keeps_the_interpreter_is_killed_and_never_closes(run):
    child = b"python -c 'import time; print(1, flush=True); time.sleep(100)'"
    result, said = await run(f"import ctypes; ctypes.PyDLL(None).system({child})", stopped=True)
    assert (result.report.outcome, result.exit_code, said) == ("killed", 137, None)


async def test_the_time_limits_grace_period_closes_the_run(owner, tmp_path):
    code, limits = "import time; time.sleep(100)", {"time": "8s"}
    manifest = write_agent(tmp_path / "a", code, attestation=owner.attestation, limits=limits)
    bundle = await owner.publish(manifest, tmp_path / "b", {})
    result = await owner.run(bundle, receipt=True)
    said = open_receipt(result.receipt, read_bundle(bundle).config.broker).asserted
    assert (result.exit_code, said.ending, said.exit_status) == (124, "terminated", 143)


async def test_a_failed_hook_shows_in_the_statement_and_the_outcome_without_its_words(run):
    code = "class Zoe(KeyError): pass\ndef fail(): raise Zoe('Zoe')\nat_end(fail)\n" + WITH_HOOK
    result, said = await run(code)
    report = result.report
    assert (report.outcome, report.code, report.exit_code) == ("incomplete", "closing-failed", 126)
    assert said.failures == ("The guest's last work failed with KeyError.",)
    assert (result.stdout, report.reason) == (b"hook\n", said.failures[0])


async def test_a_run_that_dies_passes_for_closed_nowhere(run):
    report = (await run("os._exit(0)", receipt=False))[0].report
    assert (report.outcome, report.exit_code, report.closed) == ("exited", 0, False)
    for code, exit_code in (("os._exit(0)", 126), ("os._exit(3)", 3)):
        result, said = await run(code)
        report = result.report
        assert (report.outcome, report.code, said) == ("incomplete", "never-closed", None)
        assert report.exit_code == exit_code


async def test_an_agent_that_reuses_our_descriptors_keeps_its_files_and_still_closes(run):
    result, said = await run("""
        os.closerange(3, 64)
        mine = [os.open(f'/tmp/{n}', os.O_RDWR | os.O_CREAT) for n in range(16)]
        [guest] = [each for each in gc.get_objects() if type(each).__name__ == 'Attester']
        guest.hang_up()
        print({os.fstat(each).st_size for each in mine})
    """)
    assert (result.stdout, said.exit_status) == (b"{0}\n", 0), result.stderr
