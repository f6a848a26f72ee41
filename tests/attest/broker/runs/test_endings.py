"""However an agent ends, its receipt says so, and its code and signals are plain Python's."""

import textwrap

import msgspec
import pytest
import pytest_asyncio

from attest.receipts import open_receipt
from enclave.backends.measuring import read_bundle
from tests.agents import probe, write_agent
from tests.enclave.backends.gramine.owners import owner_for
from tests.enclave.run.scene import Watched
from tests.enclave.run.test_conformance import backend

__all__ = ["backend"]

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

PRELUDE = "import atexit, ctypes, os, signal, threading, time\n"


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
        ("os._exit(0)", "exited", 0),
        ("os._exit(3)", "exited", 3),
        ("os.execv('/bin/sh', ['sh', '-c', 'exit 5'])", "exited", 5),
        ("os.closerange(0, 4096)", "exited", 0),
        ("ctypes.string_at(0)", "crashed", 139),
        ("os.abort()", "crashed", 134),
        ("atexit.register(os.abort); 1 / 0", "crashed", 134),
        ("os.fork() or 1 / 0; os.wait(); sys.exit(1)", "exited", 1),
    ],
)
async def test_the_statement_has_the_status_that_the_process_has(run, code, ending, status):
    result, said = await run(code)
    assert (result.report.outcome, result.exit_code, result.report.closed) == ("exited", status, 1)
    assert (said.ending, said.exit_status) == (ending, status)
    assert b"/enclave/" not in result.stderr


async def test_children_neither_close_the_run_nor_outlive_sigterm(run):
    result, said = await run("""
        if not os.fork():
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        for _ in range(3):
            if not (child := os.fork()):
                time.sleep(100)
            os.kill(child, 15)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert result.stdout.split() == [b"5", b"-15", b"-15", b"-15"], result.stderr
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
        ("up(); ctypes.PyDLL(None).sleep(100)", "terminated", 143),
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
    ids=["default", "in native code", "holding the GIL", "own handler", "raised again", "asyncio"],
)
async def test_sigterm_closes_the_run(run, code, ending, status):
    result, said = await run(f"up = lambda: print('up')\n{code}", stopped=True)
    report = result.report
    assert (report.outcome, report.exit_code) == ("interrupted", status), report.reason
    assert (said.ending, said.exit_status) == (ending, status)


async def test_the_time_limits_grace_period_closes_the_run(owner, tmp_path):
    code, limits = "import time; time.sleep(100)", {"time": "8s"}
    manifest = write_agent(tmp_path / "a", code, attestation=owner.attestation, limits=limits)
    bundle = await owner.publish(manifest, tmp_path / "b", {})
    result = await owner.run(bundle, receipt=True)
    said = open_receipt(result.receipt, read_bundle(bundle).config.broker).asserted
    assert (result.exit_code, said.ending, said.exit_status) == (124, "terminated", 143)


async def test_a_run_that_dies_passes_for_closed_nowhere(run, backend):
    result, said = await run("os.kill(os.getppid(), 9); time.sleep(100)")
    assert (result.exit_code, result.report.closed, said) == (137, False, None)
