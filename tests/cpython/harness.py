"""Runs CPython's tests natively and in a bundle. Neither side has any network but its loopback."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import time
import zipfile
from contextlib import asynccontextmanager
from pathlib import Path

import enclave
from tests.agents import write_agent
from tests.cpython.modules import MODULES
from tests.support import REPOSITORY

PYTHON = os.path.realpath(sys._base_executable)
SUITE = Path(sysconfig.get_path("stdlib"), "test")
AGENT = Path(__file__).with_name("agent.py")
CACHE = REPOSITORY / ".cache" / "cpython"
PATIENCE_SECONDS = 90  # for one test

# An ordinary user on this machine's own files, who cannot change them or reach its network.
_NATIVELY = """bwrap --unshare-all --die-with-parent --new-session --uid 1000 --gid 1000
    --cap-drop ALL --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --chdir /tmp --clearenv
    --setenv PATH /usr/bin:/bin --setenv HOME /tmp --setenv LANG C.UTF-8"""


def has_suite():
    return (SUITE / "test_os.py").exists()


async def native_results(module):
    """Each test's outcome and its detail, by id. They are kept until this Python changes."""
    key = hashlib.sha256(f"{PYTHON} {sys.version} {_NATIVELY}".encode() + AGENT.read_bytes())
    kept = CACHE / f"native-{key.hexdigest()[:16]}" / f"{module}.json"
    if not kept.exists():
        results = await _run_to_the_end(_launch_natively, module, None, PATIENCE_SECONDS)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(results))
    return json.loads(kept.read_text())


async def _launch_natively(folder, module, stop):
    shutil.copy(AGENT, folder)
    process = await asyncio.create_subprocess_exec(
        *("env", "--default-signal"),  # a background job would pass on its ignored SIGINT
        *(*_NATIVELY.split(), "--bind", folder, "/tmp/out"),
        *(PYTHON, "/tmp/out/agent.py", "/tmp/out", module),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: process.returncode is None and process.kill())
    try:
        _, errors = await process.communicate()
    finally:
        stopping.cancel()
    return f"exit code {process.returncode}: {errors[-1500:].decode(errors='replace')}"


@asynccontextmanager
async def inside(backend, folder, patience=PATIENCE_SECONDS):
    """Yield a function that runs a module's `wanted` tests in a bundle with default settings."""
    manifest = write_agent(
        folder / "agent",
        AGENT.read_text(),
        files_in_folder={"requirements.txt": f"{_suite_as_wheel(folder)}\n"},
        files=[{"path": "/out", "mode": "write"}],
    )
    bundle = folder / "cpython.bundle"
    await enclave.build(manifest, bundle, dev=True, gramine=backend != "sim")
    async with enclave.Runner(dev=True, backend=backend) as runner:

        async def launch(out, module, stop):
            done = await runner.run(bundle, args=["/out", module], mounts={"/out": out}, stop=stop)
            report, errors = done.report, done.stderr[-1500:].decode(errors="replace")
            return f"{errors}\n{report.outcome}, exit code {report.exit_code}. {report.reason}"

        yield lambda module, wanted: _run_to_the_end(launch, module, wanted, patience)


async def _run_to_the_end(launch, module, wanted, patience):
    """Launch again after each test that takes its process down, until none is left."""
    results = {}
    while wanted != []:
        records, ending = await _run_once(launch, module, wanted, patience)
        listed = next((tests for _, state, tests in records if state == "listed"), wanted or [])
        found = {test: [state, detail] for test, state, detail in records if state != "listed"}
        broken = {test: ending for test, (state, _) in found.items() if state == "started"}
        results |= found | broken
        wanted = [test for test in listed if test not in results]
        if not broken:
            return results | {test: _why_not_run(test, found) or ending for test in wanted}
    return results


async def _run_once(launch, module, wanted, patience):
    with tempfile.TemporaryDirectory() as name:
        folder, stop = Path(name), asyncio.Event()
        (folder / "wanted.json").write_text(json.dumps(wanted))
        (log := folder / "log").touch()
        running = asyncio.create_task(launch(folder, module, stop))
        while not (await asyncio.wait([running], timeout=1))[0]:
            if time.time() - log.stat().st_mtime > patience:
                stop.set()
        lines = log.read_text().split("\n")[:-1]
        ending = ["hung" if stop.is_set() else "crashed", running.result()]
        return [json.loads(line) for line in lines], ending


def _why_not_run(test, found):
    """unittest calls a failed set-up `setUpClass (module.Class)` or `setUpModule (module)`."""
    for name, outcome in found.items():
        scope = re.fullmatch(r"setUp\w+ \((.*)\)", name)
        if name in MODULES or (scope and test.startswith(f"{scope[1]}.")):
            return outcome
    return None


def _suite_as_wheel(folder):
    """A bundle leaves the tests out. As a package, they are there for isolated children too."""
    extensions = Path(next(path for path in sys.path if path.endswith("lib-dynload")))
    members = {path.name: path for path in extensions.glob("*test*.so")}
    members |= {str(path.relative_to(SUITE.parent)): path for path in _needed_files()}
    info = "cpython_tests-1.dist-info"
    wheel = folder / "cpython_tests-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, path in sorted(members.items()):
            member = zipfile.ZipInfo(name)
            member.external_attr = path.stat().st_mode << 16
            archive.writestr(member, path.read_bytes())
        notes = {
            "METADATA": "Metadata-Version: 2.1\nName: cpython-tests\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "".join(f"{name},,\n" for name in sorted(members)),
        }
        for name, text in notes.items():
            archive.writestr(zipfile.ZipInfo(f"{info}/{name}"), text)
    return wheel


def _needed_files():
    """The chosen modules, and whatever they or their helpers mention by name."""
    names = {"__init__", "support", *MODULES}
    for _ in range(3):
        tops = [path for path in SUITE.iterdir() if path.name.partition(".")[0] in names]
        files = [each for top in tops for each in (top, *top.rglob("*")) if each.is_file()]
        files = [each for each in files if "__pycache__" not in each.parts]
        text = "".join(each.read_text("latin-1") for each in files if each.suffix == ".py")
        text = re.sub(r"(?m)^\s*#.*|def test_\w+", "", text)
        names |= set(re.findall(r"(?!test_)\b[\w-]+", text))
        names |= set(re.findall(r"(?:from test\.|import test\.|import )(test_\w+)", text))
    return files


async def compare(backend, modules, folder, *, jobs=3, patience=PATIENCE_SECONDS, only=""):
    """Yield each module as it ends, with the outcome inside of each test that passes natively."""
    slots = asyncio.Semaphore(jobs)
    async with inside(backend, folder, patience) as run, asyncio.TaskGroup() as group:

        async def both_sides(module):
            async with slots:
                native = await native_results(module)
                passing = [test for test, (state, _) in native.items() if state == "passed"]
                wanted = [test for test in passing if re.search(only, test)]
                results = await run(module, wanted)
                return module, {test: results.get(test, ["missing", ""]) for test in wanted}

        for each in asyncio.as_completed([group.create_task(both_sides(m)) for m in modules]):
            yield await each


def last_line(detail):
    return detail.strip().rpartition("\n")[2][:160]
