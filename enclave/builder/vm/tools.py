"""Runs the build's tools, which see nothing of this machine but the folders given to them."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from attest.errors import Unavailable
from enclave.jail.bubblewrap import explain_failure, find_bubblewrap

NATIVE = Path(__file__).with_name("native")
_ENVIRONMENT = {
    "PATH": "/usr/bin:/usr/sbin",
    "SOURCE_DATE_EPOCH": "315532800",  # 1980, before which FAT has no dates
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TMPDIR": "/build",
}


class Tools(msgspec.Struct, frozen=True):
    """Programs in `root`, which start in /build, the only folder that they can write to."""

    root: Path
    work: Path
    views: Mapping[str, Path] = {}  # further folders, by where they appear

    def run(self, *words: str, stdin: str = "") -> bytes:
        """Return the program's output."""
        bubblewrap = find_bubblewrap()
        command = [
            bubblewrap.path,
            "--unshare-all",
            "--die-with-parent",
            "--uid",
            "0",
            "--gid",
            "0",
        ]
        command += ["--cap-drop", "ALL", "--dev", "/dev", "--chdir", "/build"]
        for name in ("lib", "lib64"):
            command += ["--symlink", f"usr/{name}", f"/{name}"]
        for place, folder in {"/usr": self.root / "usr", "/src": NATIVE, **self.views}.items():
            command += ["--ro-bind", str(folder), place]
        command += ["--bind", str(self.work), "/build", "--", *words]
        done = subprocess.run(
            command, input=stdin.encode(), capture_output=True, env=_ENVIRONMENT, umask=0o022
        )
        if done.returncode:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            if said.startswith("bwrap:") and "execvp" not in said:
                raise explain_failure(bubblewrap, said)
            raise Unavailable(
                f"{words[0]} failed while making the VM's image:\n{said[-2000:]}",
                "Check that the cache's disk has 2 GB free, and that no input is left out.",
            )
        return done.stdout

    def compile_python(self, folder: str, place: str) -> None:
        """Write bytecode for `folder`, which the image has at `place`. It records no dates."""
        options = ("-q", "-f", "--invalidation-mode=unchecked-hash", "-s", folder, "-p", place)
        self.run("python3", "-m", "compileall", *options, folder)


def settle_modes(folder: Path) -> None:
    """Leave no trace of the builder's umask, and no set-id bit."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
