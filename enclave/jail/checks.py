"""What `enclave doctor` says about the jail. It starts real ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from attest.errors import Problem
from enclave.base.checks import Check
from enclave.config import Limits
from enclave.jail import landlock
from enclave.jail.bubblewrap import find_bubblewrap
from enclave.jail.launch import start_jail
from enclave.jail.limits import DELEGATE
from enclave.jail.spec import JailSpec, LimitName, Listen, Mount

_LIMITS = Limits(memory=2**28, cpus=1, processes=16, time=30)


def checks() -> list[Check]:
    """A check fails only if no agent can run. Weaker confinement shows in its detail."""
    try:
        bubblewrap = find_bubblewrap()
        with ThreadPoolExecutor(1) as thread:  # the caller's may have a loop of its own
            enforcement = thread.submit(asyncio.run, _try_jail()).result()
    except Problem as problem:
        return [Check("jail", False, problem.cause, problem.remedy)]
    version = ".".join(map(str, bubblewrap.version))
    note = "" if bubblewrap.sizes_tmpfs else "; 0.7 or later would also bound the size of /tmp"
    return [
        Check("jail", True, f"confined a program with bubblewrap {version} and seccomp{note}"),
        _limits(enforcement),
        _landlock(),
    ]


async def _try_jail() -> dict[str, str]:
    system = [Path(path) for path in ("/usr", "/bin", "/lib", "/lib64")]
    spec = JailSpec(
        ["/bin/true"],
        mounts=[Mount(path, str(path), trusted=True) for path in system if path.exists()],
        listeners=[Listen("127.0.0.2", 443)],
        limits=_LIMITS,
        waive=frozenset(get_args(LimitName)),
    )
    async with start_jail(spec) as jail:
        if code := (await jail.wait()).code:
            raise Problem(f"/bin/true ended with {code} in the jail.", "Please report this.")
        return jail.enforcement


def _landlock() -> Check:
    version = landlock.version()
    if landlock.guards_sockets():
        return Check("landlock", True, f"version {version} guards files and unix sockets")
    found = f"version {version} guards files" if version else "not in this kernel"
    detail = f"{found}; a unix socket that appears in a mounted folder during a run can be reached"
    remedy = "Keep sockets out of mounted folders, or use a kernel with Landlock 9."
    return Check("landlock", True, detail, remedy)


def _limits(enforcement: dict[str, str]) -> Check:
    detail = ", ".join(
        f"{name}: {'cannot be enforced' if how == 'waived' else how}"
        for name, how in enforcement.items()
    )
    exact = all(how.startswith(("cgroup", "timer")) for how in enforcement.values())
    return Check("limits", True, detail, "" if exact else f"For exact limits, use: {DELEGATE}")
