"""The facts about a machine that bear on its figures. No host or user name is among them."""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from attest.errors import Unavailable
from enclave.backends.gramine.checks import DEVICE
from enclave.base.release import VERSION
from enclave.bench.processes import Command, call, find

_PROGRAMS = {"gvisor": "runsc", "sim": "bwrap", "gramine-direct": "gramine-manifest"}


def describe(used: Iterable[str], load_before: float) -> dict[str, str]:
    """The facts by heading, with the version of each program in `used`."""
    processors = Path("/proc/cpuinfo").read_text(errors="replace")
    model = re.search(r"^model name\s*: (.*)$", processors, re.MULTILINE)
    virtual = ", virtual" if re.search(r"\bhypervisor\b", processors) else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    system = f"Linux {platform.release()}"
    with suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    programs = [f"enclave-runner {VERSION}", f"Python {platform.python_version()}"]
    for name in used:
        with suppress(Unavailable):
            program = _PROGRAMS.get(name, name)
            flag = "-v" if name == "tinyproxy" else "--version"
            said = call(Command([find(program, program), flag], os.environ))
            if number := re.search(rb"\d+\.\d[\w.~]*", said):
                programs.append(f"{program.removesuffix('-manifest')} {number[0].decode()}")
    return {
        "Processor": f"{len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}{virtual}",
        "Memory": f"{memory / 2**30:.0f} GiB",
        "SGX": "present" if os.path.exists(DEVICE) else "absent",
        "System": system,
        "User": "unprivileged" if os.geteuid() else "root",
        "Programs": ", ".join(programs),
        "Load average before": f"{load_before:.2f}",
    }
