"""The table of differences is the one source of the shim's messages and of the manual's table.

After changing it, run this file as a module to rewrite the manual.
"""

import errno
import re
from pathlib import Path

from enclave.guest import shim
from enclave.guest.shim.differences import DIFFERENCES
from tests.support import REPOSITORY

PAGE = REPOSITORY / "docs/reference/gramine.md"
HEAD = "| Under Gramine | Instead | Error, named on stderr |\n|---|---|---|\n"
TABLE = re.compile(re.escape(HEAD) + r"(?:\|.*\n)*")


def table():
    rows = []
    for each in DIFFERENCES.values():
        error = "" if not each.error else f"`{errno.errorcode[each.error]}`"
        error += ", and the run is `incomplete`" if each.error == errno.EIO else ""
        rows.append(f"| {each.summary[0].upper()}{each.summary[1:]} | {each.remedy} | {error} |\n")
    return HEAD + "".join(rows)


def test_the_manual_shows_the_table():
    assert TABLE.search(PAGE.read_text())[0] == table()


def test_exactly_the_differences_that_have_an_error_are_refused_somewhere():
    folder = Path(shim.__file__).parent
    source = "".join(path.read_text() for path in (*folder.glob("*.py"), *folder.glob("*/*.c")))
    named = re.findall(r"(?i)\bREFUSED?\(([^)]*)\)", source)
    refused = set(re.findall(r"\w+", " ".join(named).lower())) & DIFFERENCES.keys()
    refused |= {name for name, each in DIFFERENCES.items() if each.system_calls}
    assert refused == {name for name, each in DIFFERENCES.items() if each.error}


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
