import re
import shutil
import subprocess
from pathlib import Path

import pytest

from enclave.jail import executable, libc
from enclave.jail.syscalls import rules

HEADER = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")


@pytest.mark.skipif(not shutil.which("as"), reason="needs binutils")
def test_the_machine_code_is_what_its_listing_says(tmp_path):
    listing = "\n".join([".intel_syntax noprefix", *(text for _, text in executable.CODE), ""])
    subprocess.run(["as", "-o", tmp_path / "o"], input=listing, text=True, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", tmp_path / "o"], check=True)
    assert (tmp_path / "o").read_bytes().hex(" ") == " ".join(code for code, _ in executable.CODE)


@pytest.mark.skipif(not HEADER.exists(), reason="needs the kernel's headers")
def test_names_and_numbers_are_the_kernels():
    known = {name: int(n) for name, n in re.findall(r"__NR_(\w+) (\d+)", HEADER.read_text())}
    assert (executable._NUMBERS | libc._NUMBERS).items() <= known.items()
    assert {rule.name for rule in rules(pinned=False)} - {"futex_waitv"} <= known.keys()
