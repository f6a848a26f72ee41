"""`enclave seal` against Debian's `age`, in speed and in memory.

`age` takes one file, so it is timed on the folder's tar archive, made beforehand, and also behind
`tar` in a pipe, which is the same job. Each side writes a new file to the same disk, and our time
includes Python's start. So the target for speed is missed at small sizes.
"""

import os
import shutil
from functools import partial

from benchmarks.harness import Bench, Figures
from enclave.bench.processes import Command, find, time_command
from enclave.bench.results import Target
from enclave.owner.keys import OwnerKey
from tests.support import ENCLAVE

ROUNDS = 5
SPEED, MEMORY = "speed, MiB/s", "peak memory, MB"


async def run(bench: Bench, *, mebibytes: int = 1024, files: int = 10_000) -> None:
    """Seal random files with each command, and unseal them."""
    folder = bench.folder
    if bench.quick:
        mebibytes, files = 1, 10

    def timed(program: str, *words: str) -> Figures:
        (folder / "out.age").unlink(missing_ok=True)
        shutil.rmtree(folder / "opened", ignore_errors=True)
        if not bench.quick:
            os.sync()  # so that no command pays for the last one's writes
        done = time_command(Command([find(program, program), *words], os.environ, folder))
        return {SPEED: mebibytes / done.seconds, MEMORY: done.peak_memory / 1e6}

    for number in range(files):
        path = folder / "plain" / str(number // 100) / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(mebibytes * 2**20 // files))
    timed("tar", "cf", "plain.tar", "plain")
    timed("age-keygen", "-o", "key")
    timed(*ENCLAVE, "seal", "plain", "--key", "key")
    age = f"age -r {OwnerKey.load(folder / 'key').recipient} -o out.age"
    commands = {
        "age, on a ready archive": [*age.split(), "plain.tar"],
        "tar | age": ["sh", "-c", f"tar c plain | {age}"],
        "enclave seal": [*ENCLAVE, "seal", "plain", "-o", "out.age", "--key", "key"],
        "enclave unseal": [*ENCLAVE, "unseal", "plain.age", "-o", "opened", "--key", "key"],
    }
    samples = await bench.take({name: partial(timed, *each) for name, each in commands.items()})
    *peers, seal, unseal = commands
    for peer in peers:
        pair = {name: samples[SPEED][name] for name in (peer, seal)}
        bench.report(SPEED, pair, Target("", "at least", 0.5))
    bench.report(SPEED, {unseal: samples[SPEED][unseal]})
    bench.report(MEMORY, {seal: samples[MEMORY][seal]}, Target("", "at most", 200))
    bench.report(MEMORY, {unseal: samples[MEMORY][unseal]})
