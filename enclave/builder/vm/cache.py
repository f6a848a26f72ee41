"""Keeps each step's result, so that a change to our code repeats only the last step."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from enclave.backends.vm.image import Image, read_image
from enclave.base.home import cache_folder, make_private
from enclave.builder.vm import inputs as step_one
from enclave.builder.vm.assembly import RUNNER, assemble, our_sources
from enclave.builder.vm.inputs import Inputs, read_inputs
from enclave.builder.vm.system import make_system

KEPT = {"inputs": 1, "system": 1, "image": 4, "bare": 1}  # besides those used lately
IN_USE_SECONDS = 15 * 60  # to build on one or open it. A running VM outlives its files

_HERE = Path(__file__).parent
_SYSTEM_CODE = ("inputs.py", "tools.py", "system.py", "native/init.c")
_PROGRAM = "program"

Step = Callable[[str], None]


def cached_image(
    step: Step = lambda _: None, *, console: bool = False, program: str | None = None
) -> Image:
    """The image of this installation. Only the first call needs the network.

    For tests and debugging, `console` shows the kernel's log and the runner's output on the serial
    port, and `program` is source to run in place of the runner. Each changes the measurements.
    """
    system, sources = cached_system(cached_inputs(step), step), our_sources()
    if program is not None:
        sources[f"{_PROGRAM}.py"] = program.encode()

    def fill(folder: Path) -> None:
        step("Making the VM's image")
        module = RUNNER if program is None else _PROGRAM
        assemble(system, sources, folder, module=module, console=console)

    stub = (_HERE / "native/stub.c").read_bytes()
    return read_image(cached("image", [system.name, sources, stub, console], fill))


def cached_inputs(step: Step) -> Inputs:
    """The packages that were Debian's newest when they were first needed."""
    wanted = [step_one.ROOT_PACKAGES, step_one.TOOL_PACKAGES, step_one.wanted_wheels()]
    return read_inputs(cached("inputs", wanted, lambda new: step_one.download(new, step)))


def cached_system(inputs: Inputs, step: Step) -> Path:
    """The folder that `make_system` fills from these inputs."""
    key = [inputs.debs, inputs.wheels, [(_HERE / name).read_bytes() for name in _SYSTEM_CODE]]
    return cached("system", key, lambda new: make_system(inputs, new, step))


def cached(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`. One process fills it while the others wait."""
    folder = make_private(make_private(cache_folder()) / "vm")
    path = folder / f"{kind}-{hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]}"
    if not path.is_dir():
        with open(folder / f"{kind}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.is_dir():
                partial = folder / f"{kind}.partial"
                shutil.rmtree(partial, ignore_errors=True)  # what a failed build left
                _trim(folder, kind, partial)
                partial.mkdir()
                fill(partial)
                partial.rename(path)
    os.utime(path)
    return path


def _trim(folder: Path, kind: str, trash: Path) -> None:
    """By a rename, so that nobody finds half of one."""
    for path in sorted(folder.glob(f"{kind}-*"), key=os.path.getmtime)[: -KEPT[kind]]:
        if time.time() - path.stat().st_mtime > IN_USE_SECONDS:
            shutil.rmtree(path.rename(trash))
