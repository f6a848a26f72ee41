"""An ordinary user's runner sees less of /proc than root's. It must neither miss nor imagine."""

import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from enclave.config import Limits
from enclave.control.drift import host_namespaces, jail_drift
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from enclave.services.limits.disk import DiskWatch
from enclave.services.limits.scan import Scan
from tests.enclave.jail.harness import MIB, drop_root, python
from tests.support import REPOSITORY, until

AGENTS = {
    "ordinary": "os.fork() or os._exit(0)",  # and leaves a zombie
    "deleted": "os.write(os.open('/out', os.O_TMPFILE | os.O_RDWR), bytes(2 * 2**20))",
    "closed folder": "os.mkdir('/out/closed', 0)",
    "closed process": "import ctypes; ctypes.CDLL(None).prctl(4, 0)",
}


async def look_at(code):
    with tempfile.TemporaryDirectory() as name, ExitStack() as held:
        code += "\nopen('/out/ready', 'w')\nimport time; time.sleep(20)"
        mounts = [Mount(Path(name), "/out", writable=True)]
        async with start_jail(python(code, mounts=mounts, defaults=jail_defaults())) as jail:
            await until(Path(name, "ready").exists)
            watch = DiskWatch(Limits(), jail, held)
            scan = Scan(60, watch._abandon)
            scan.take(watch._folders, jail.root)
            drift = jail_drift(jail, host_namespaces())
            return [scan.complete, scan.apparent // MIB, drift and drift.reason]


def test_an_ordinary_user_sizes_what_it_can_admits_what_it_cannot_and_sees_no_drift():
    command = [sys.executable, "-m", "tests.enclave.services.limits.test_unprivileged"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "ordinary": [True, 0, None],
        "deleted": [True, 2, None],
        "closed folder": [False, 0, None],
        "closed process": [False, 0, None],
    }


if __name__ == "__main__":
    drop_root()
    print(json.dumps({name: asyncio.run(look_at(code)) for name, code in AGENTS.items()}))
