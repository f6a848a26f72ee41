"""How much sooner Python starts than by the usual recipe: `python -m benchmarks.gramine`.

Both run the same interpreter, libraries and packages under gramine-direct, with no jail and no
attestation. The recipe lists every file as trusted, and has bytecode that Python need not check.
"""

import asyncio
import compileall
import hashlib
import os
import py_compile
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import enclave
from enclave.backends.gramine import places
from enclave.builder.interpreter import IMPORTER
from enclave.contract import layout
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import Unpacked

PROGRAMS = ("pass", "import openai")


def usual_recipe(ours: Unpacked):
    tree = ours.folder / "usual"
    shutil.copytree(ours.root, tree, ignore=shutil.ignore_patterns("__pycache__", f"{IMPORTER}.*"))
    for own in ("enclave", "gramine", "lib64"):
        shutil.rmtree(tree / own)
    for amended in (*tree.glob("usr/*/*/encodings/__init__.py"), *tree.glob("usr/*/*/pkgutil.py")):
        lines = amended.read_text().splitlines(keepends=True)
        amended.write_text("".join(line for line in lines if IMPORTER not in line))
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(tree, quiet=2, invalidation_mode=unchecked)

    fs, sgx = ours.manifest["fs"], ours.manifest["sgx"]
    trusted = [each for each in sgx["trusted_files"] if places.GLIBC in each["uri"]]
    trusted += [
        {
            "uri": f"file:{path.relative_to(ours.folder)}",
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        }
        for path in sorted(tree.rglob("*"))
        if path.is_file()
    ]
    mounts = [each for each in fs["mounts"] if each["path"] in (layout.GLIBC_FOLDER, "/tmp")]
    return {
        **ours.manifest,
        "fs": {**fs, "root": {"uri": "file:usual"}, "mounts": mounts},
        "sgx": {**sgx, "trusted_files": trusted, "allowed_files": []},
    }


def seconds(command, folder):
    """On the clock, and of processor time."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(ours, recipe, program, rounds):
    commands = [
        ours.command("usual", "-I", "-c", program, manifest=recipe),
        ours.command("ours", "-I", "-c", program),
    ]
    # Taking turns, so that a noisy neighbour slows both alike. The first round only warms up.
    times = [[seconds(each, ours.folder) for each in commands] for _ in range(rounds + 1)][1:]
    for column, clock in enumerate(("wall", "CPU")):
        pairs = [(usual[column], packed[column]) for usual, packed in times]
        usual, packed = map(statistics.median, zip(*pairs, strict=True))
        low, ratio, high = statistics.quantiles([slow / fast for slow, fast in pairs])
        print(
            f"{program}, {clock}: recipe {usual:.2f} s, bundle {packed:.2f} s: "
            f"{ratio:.1f}x (quartiles {low:.1f} to {high:.1f})"
        )


def main(rounds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ENCLAVE_HOME"] = str(folder / "home")
        manifest = write_agent(folder / "agent", files_in_folder={"requirements.txt": "openai"})
        built = asyncio.run(enclave.build(manifest, folder / "bundle", dev=True, gramine=True))
        ours = Unpacked(built.path, folder)
        recipe = usual_recipe(ours)
        counts = [len(each["sgx"]["trusted_files"]) for each in (recipe, ours.manifest)]
        print("Trusted files: recipe {:,}, bundle {:,}".format(*counts))
        for program in PROGRAMS:
            compare(ours, recipe, program, rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 11)
