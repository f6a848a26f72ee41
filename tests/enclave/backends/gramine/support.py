"""Launching a bundle's enclave by hand, as a host that ignores the runner's checks would."""

import os
import subprocess
from pathlib import Path

import pytest
import tomli_w

from enclave.backends.gramine import places
from enclave.backends.gramine.installation import find_gramine
from enclave.backends.gramine.translate import translate
from enclave.bundle.archive import read_archive
from enclave.bundle.read import open_bundle
from enclave.contract import layout
from tests.agents import write_agent

needs_gramine = pytest.mark.gramine

# Would break out of a template, or out of a TOML string, if any text were pasted into either.
AWKWARD_NAME = "a\"b'c\\ {{ 7 * 7 }} #\n[sgx]\ndebug = true\né.txt"


def write_sample(folder):
    return write_agent(
        folder,
        files_in_folder={
            "guard.py": "NAME = 'guard'\n",
            "data/rules.txt": "be careful",
            "data/cases/one.txt": "one",
            f"data/{AWKWARD_NAME}": "awkward",
        },
        files=[{"path": "/data", "from": "data"}, {"path": "/app/out", "mode": "write"}],
        limits={"enclave_size": "256MiB", "enclave_threads": 16},
        attestation={"product": 7, "svn": 2},
    )


def supervised(code):
    """Python that runs `code` where an agent runs: in a child, which a supervisor serves."""
    return f"""
import os, sys
sys.path.insert(0, {layout.GUEST_FOLDER!r})
from enclave.guest.child import Child
def become(_):
    exec({code!r}, {{}})
    sys.exit()
child = Child(become, captures=False)
from enclave.guest.serving import ChildServer
server = ChildServer(child, {{}}, [dict(path='/app/out', mode='write', sealed=False)])
child.start({{}})
os._exit(server.run())
"""


class Unpacked:
    """A folder from which `gramine-direct` starts the bundle's Python, with no guest or jail."""

    def __init__(self, bundle: Path, folder: Path):
        self.folder, self.root = folder, folder / places.TREE
        with open_bundle(bundle) as descriptor:
            self.bundle = read_archive(descriptor, bundle, copy_to=self.root)
        self.gramine = find_gramine()
        (folder / places.MIRROR).symlink_to(places.TREE)
        (folder / places.INSTALLATION).symlink_to(self.gramine.folder)
        config = self.bundle.config
        self.manifest = translate(
            config, config.gramine.sgx, self.bundle.entries, self.gramine.files
        )

    def path(self, inside) -> Path:
        return Path(f"{self.root}{inside}")

    def command(self, name, *words, manifest=None):
        """Write the manifest with other arguments for Python, and return what starts it."""
        manifest = manifest or self.manifest
        loader = {**manifest["loader"], "argv": [layout.PYTHON, *words]}
        (self.folder / f"{name}.manifest").write_text(tomli_w.dumps({**manifest, "loader": loader}))
        return ["gramine-direct", name]

    def python(self, *words):
        """Gramine puts the program's stderr on stdout."""
        return subprocess.run(
            self.command("test", *words),
            cwd=self.folder,
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
