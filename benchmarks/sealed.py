"""`enclave seal` against Debian's `age`: `python -m benchmarks.sealed [MIB] [FILES] [ROUNDS]`.

`age` takes one file, so it is timed on the folder's tar archive, made beforehand, and also behind
`tar` in a pipe, which is the same job. Each side writes a new file to the same disk, and our time
includes Python's start. Exits 1 if a target is missed, which it will be at small sizes.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from enclave.owner.keys import OwnerKey
from tests.support import ENCLAVE

LEAST_RATIO = 0.5
MOST_MEGABYTES = 200


def timed(command, folder):
    """Seconds on the clock, and the largest process's megabytes."""
    os.sync()  # so that no command pays for the last one's writes
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def measure(folder, mebibytes, files, rounds):
    for number in range(files):
        path = folder / "plain" / str(number // 100) / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(mebibytes * 2**20 // files))
    subprocess.run(["tar", "cf", "plain.tar", "plain"], cwd=folder, check=True)
    subprocess.run(["age-keygen", "-o", "key"], cwd=folder, check=True, capture_output=True)
    age = f"age -r {OwnerKey.load(folder / 'key').recipient} -o out.age"
    commands = {
        "age, on a ready archive": [*age.split(), "plain.tar"],
        "tar | age": ["sh", "-c", f"tar c plain | {age}"],
        "enclave seal": [*ENCLAVE, "seal", "plain", "-o", "out.age", "--key", "key"],
    }
    samples = {name: [] for name in [*commands, "enclave unseal"]}
    for _ in range(rounds):
        for name, command in commands.items():
            (folder / "out.age").unlink(missing_ok=True)
            samples[name].append(timed(command, folder))
        unseal = [*ENCLAVE, "unseal", "out.age", "-o", "opened", "--key", "key"]
        samples["enclave unseal"].append(timed(unseal, folder))
        shutil.rmtree(folder / "opened")
    return samples


def main(mebibytes=1024, files=10_000, rounds=5):
    with tempfile.TemporaryDirectory() as folder:
        samples = measure(Path(folder), mebibytes, files, rounds)
    print(f"{mebibytes:,} MiB in {files:,} files; medians of {rounds} interleaved rounds")
    ours, ratios = samples["enclave seal"], []
    for name, taken in samples.items():
        seconds, peak = statistics.median(s for s, _ in taken), max(m for _, m in taken)
        if name.startswith("enclave"):
            print(f"{name:<24}{seconds:7.2f} s  at most {peak:.0f} MB")
            continue
        each = [theirs[0] / mine[0] for theirs, mine in zip(taken, ours, strict=True)]
        ratios.append(statistics.median(each))
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(f"{name:<24}{seconds:7.2f} s  seal has {ratios[-1]:.2f} of its speed ({spread})")
    return int(min(ratios) < LEAST_RATIO or max(m for _, m in ours) > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
