"""Ordinary programs behind the console's pipes and in sealed folders."""

import gzip
import io
import lzma
import zipfile

import pytest

from tests.enclave.services.sealed.test_runs import site

__all__ = ["site"]
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

LIMITS = {"time": 20}  # so that a hang is a failure
PROGRAMS = {
    "reopened": ("sys.stdout = open(1, 'w', closefd=False); print(KEY)", b"[secret key]\n"),
    "never closed": ("out = open('/dev/stdout', 'w'); out.write('last')", b"last"),
    "large buffer": (
        "sys.stdout = open(1, 'w', 2**21, closefd=False); print('x' * 2**20)",
        b"x" * 2**20 + b"\n",
    ),
    "large finalizer": (
        "class Late:\n def __del__(_): print('x' * 2**20)\nsys.modules['__main__'].late = Late()",
        b"x" * 2**20 + b"\n",
    ),
    "binary": ("sys.stdout.buffer.write(bytes(range(256)) * 4096)", bytes(range(256)) * 4096),
    "in order": (
        "for n in range(3): os.write(1, b'a'); os.system('echo b'); print('c')",
        b"ab\nc\n" * 3,
    ),
    "pickled": ("import pickle; pickle.loads(pickle.dumps(os._exit))(0)", b""),
    "workers": (
        "import multiprocessing as m\n"
        "p = m.Process(target=print, args=['x' * 2**20]); p.start(); p.join()",
        b"x" * 2**20 + b"\n",
    ),
    "outliving": ("import subprocess; subprocess.Popen(['python', '-c', 'import time; "
                  "time.sleep(99)']); print('left')", b"left\n"),
    "exec": ("os.execv('/bin/sh', ['sh', '-c', 'echo $KEY'])", b"[secret key]\n"),
    "no descriptors": ("os.closerange(3, 4096); print(KEY)", b"[secret key]\n"),
    "closed": ("print('said'); sys.stdout.close(); os.close(1); os.close(2)", b"said\n"),
}  # fmt: skip


async def masked(site, code):
    built = await site.build(files=[], limits=LIMITS)
    return await site.run(f"import os\nKEY = os.environ['KEY']\n{code}", built, mounts={})


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_mask_neither_hangs_nor_loses_last_words(site, name):
    code, stdout = PROGRAMS[name]
    result = await masked(site, code)
    assert (result.exit_code, result.stderr, len(result.stdout)) == (0, b"", len(stdout))
    assert result.stdout == stdout


async def test_a_forked_childs_crash_is_reported_and_spoils_no_file(site):
    code = """import ctypes, faulthandler
faulthandler.enable()
if not os.fork():
    files = [open(f'/tmp/{n}', 'w') for n in range(9)]
    ctypes.string_at(0)
os.wait()
print(sum(os.path.getsize(f'/tmp/{name}') for name in os.listdir('/tmp')))"""
    result = await masked(site, code)
    assert result.stdout == b"0\n"
    assert b"Segmentation fault" in result.stderr


SCRIPT = b"class Measles(ValueError): pass\ndef measles(): raise Measles('measles')\nmeasles()"
FAILING = "open('/data/Zoe.py/measles')"
SLIPS = {
    "sealed code": "import runpy; runpy.run_path('/data/Zoe.py')",
    "relative": "exec(compile(open('/data/Zoe.py').read(), 'Zoe.py', 'exec'))",
    "warning": "import warnings; warnings.warn('Zoe has measles'); sys.exit(1)",
    "chained hook": f"sys.excepthook = lambda *it: sys.__excepthook__(*it); {FAILING}",
    "broken hook": f"sys.excepthook = None; {FAILING}",
    "no stderr": f"sys.stderr.close(); {FAILING}",
}  # fmt: skip


@pytest.mark.parametrize("name", SLIPS)
async def test_python_itself_tells_the_host_no_name_or_content(site, name):
    result = await site.run(SLIPS[name], data={"Zoe.py": SCRIPT})
    seen = (result.stdout + result.stderr).lower()
    assert (result.exit_code, b"zoe" in seen, b"measles" in seen) == (1, False, False), seen
    assert b"withheld" in seen or name == "no stderr"


async def test_files_that_python_would_close_at_exit_are_whole(site):
    code = """
        import gzip, logging.handlers, lzma, zipfile
        text, packed = gzip.open('out/gz', 'wt'), lzma.open('out/xz', 'w')
        archive = zipfile.ZipFile('out/zip', 'w')
        text.write('whole'), packed.write(b'whole'), archive.writestr('a', 'whole')
        held = logging.handlers.MemoryHandler(9, target=logging.FileHandler('out/log'))
        logging.root.addHandler(held)
        logging.warning('whole')
        sys.modules['__main__'].kept = text, packed, archive
    """
    result = await site.run(code)
    files = site.output(result)
    assert (result.stderr, files["log"]) == (b"", b"whole\n")
    assert gzip.decompress(files["gz"]) == lzma.decompress(files["xz"]) == b"whole"
    assert zipfile.ZipFile(io.BytesIO(files["zip"])).read("a") == b"whole"


async def test_native_code_that_holds_the_gil_can_write_any_amount(site):
    code = "import ctypes; ctypes.PyDLL(None).write(1, b'x' * 300_000 + KEY.encode(), 300_019)"
    result = await masked(site, code)
    assert (result.exit_code, result.stdout) == (0, b"x" * 300_000 + b"[secret key]")


@pytest.mark.parametrize(
    ("leave", "ending", "status", "last"),
    [
        ("os._exit(0)", "exited", 0, b""),
        ("os.execv('/bin/sh', ['sh', '-c', 'echo more >> out/a; echo sh'])", "exited", 0, b"sh\n"),
        ("ctypes.string_at(0)", "crashed", 139, b""),
        ("os.kill(os.getpid(), 9)", "crashed", 137, b""),
    ],
)
async def test_an_abrupt_end_keeps_the_output_and_the_console(site, leave, ending, status, last):
    code = f"import ctypes, os; open('out/a', 'w').write('so far '); print('said'); {leave}"
    result = await site.run(code, await site.build({"console": "sealed"}))
    files, said = site.output(result), site.origin.receipt.asserted
    assert files["a"] == (b"so far more\n" if last else b"so far ")
    assert (files["enclave-console/stdout"], result.stdout) == (b"said\n" + last, b"")
    assert (said.ending, said.exit_status, result.exit_code) == (ending, status, status)


async def test_a_child_reads_and_writes_the_sealed_folders(site):
    code = """
        import subprocess
        child = "import os; [n] = os.listdir('/data'); open('out/sum', 'w').write(str(4 + 100))"
        subprocess.run(['python', '-c', child], check=True)
        subprocess.run('read n < /data/n; echo $((n + 4)) > out/shell', shell=True, check=True)
    """
    result = await site.run(code, data={"n": b"100\n"})
    assert site.output(result) == {"sum": b"104", "shell": b"104\n"}, result.stderr
