"""Ordinary programs behind the console's pipes and in sealed folders."""

import gzip
import io
import lzma
import zipfile

import pytest

from tests.sealed.test_runs import site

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


async def test_a_handler_that_interrupts_a_print_keeps_its_last_words(site):
    code = """import signal
def ring(_, frame):
    if frame.f_code.co_name == 'feed':
        print('bye')
        os._exit(0)
signal.signal(signal.SIGALRM, ring)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
while True:
    print('.')"""
    result = await masked(site, code)
    assert (result.exit_code, result.stdout[-4:]) == (0, b"bye\n"), result.stderr
