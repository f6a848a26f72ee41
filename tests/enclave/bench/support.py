import json
import os
from contextlib import suppress
from pathlib import Path

from enclave.bench.results import FORMAT, Results, row

BASELINE = [40, 41, 39, 40, 42, 38, 40]


def slowed(by, on="sim"):
    return row("start-up", on, "ms", [40 * by] * len(BASELINE), "runc", BASELINE)


def results(*rows, **fields):
    usual = {"agent": None, "quick": False, "date": "2026-01-01", "machine": {}, "model_note": ""}
    empty = {"targets": (), "modelled": ()}
    return Results(format=FORMAT, rows=rows, **{**usual, **empty, **fields})


def rows_of(done, key="rows"):
    return {(each["measure"], each["on"]): each for each in json.loads(done.stdout)[key]}


def traces():
    """Every process, mount, control group and folder that a benchmark has at this moment."""
    assert os.stat(os.devnull).st_uid == os.stat("/proc").st_uid, "/dev/null has changed hands"
    places = [*map(str, Path("/dev/shm").iterdir())]
    places += Path("/proc/self/mounts").read_text().splitlines()
    places += [folder for folder, _, _ in os.walk("/sys/fs/cgroup")]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            places.append((process / "cmdline").read_text(errors="replace"))
    return {place for place in places if "enclave-bench-" in place}
