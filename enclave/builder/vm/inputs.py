"""What an image is made of, besides our code: a folder of Debian's packages, and pinned wheels."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

from attest.base.files import read_text, sha256_of
from attest.errors import BadInput, Unavailable
from enclave.builder.packages.indexes import CHECK_INDEX, COMPILE, INSTALL
from enclave.builder.packages.uv import MAX_MESSAGE, Uv, without_credentials

SUITE = "trixie"
PYTHON_VERSION = "3.13"
SUMS = "SHA256SUMS"
REQUIREMENTS = "requirements.txt"
MAX_LIST_BYTES = 2**20

# All of Debian that is in the root. No package's script is run, and none has a shell.
ROOT_PACKAGES = (
    *("python3-minimal", "python3.13-minimal", "libpython3.13-minimal", "libpython3.13-stdlib"),
    *("libc6", "libgcc-s1", "libssl3t64", "zlib1g", "libzstd1", "libexpat1", "libffi8"),
    *("libbz2-1.0", "liblzma5", "libsqlite3-0", "libuuid1", "openssl-provider-legacy"),
    *("bubblewrap", "libcap2", "libselinux1", "libpcre2-8-0", "libseccomp2"),
)
TOOL_PACKAGES = (
    *("gcc", "libc6-dev", "gnu-efi", "kmod", "cpio", "erofs-utils", "cryptsetup-bin"),
    *("mtools", "fdisk", "e2fsprogs"),
)

_ERRORS_SHOWN = 6
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SUM = re.compile(r"([0-9a-f]{64})  ([a-z0-9][\w.+~%-]*\.deb)", re.ASCII)
_PIN = re.compile(r"[a-z0-9][\w.-]*==[\w.!+]+( +--hash=sha256:[0-9a-f]{64})+", re.ASCII)
_TARGET = (f"--python-version={PYTHON_VERSION}", "--python-platform=x86_64-manylinux_2_40")
# mmdebstrap knows Debian's mirrors and keys, and sets apt up for a folder. apt checks signatures.
# The kernel comes without its dependencies, which are for making an initrd of another kind.
_DOWNLOAD = """
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
if [ -n "$BACKPORTS" ]; then
    sources="$1/etc/apt/sources.list"
    line=$(sed -n "/^deb .* $SUITE /{s/ $SUITE / $SUITE-backports /p;q}" "$sources")
    echo "$line" >>"$sources"
fi
apt-get -qq --error-on=any update
apt-get -qq --download-only install $PACKAGES
cd "$1/var/cache/apt/archives"
parts() { apt-cache depends -i "$1" | grep -oE 'linux-(image|base|binary|modules)-[0-9].*'; }
kernel=$(parts "linux-image-cloud-amd64${BACKPORTS:+/$SUITE-backports}")
apt-get -qq download "$kernel" $(parts "$kernel")
"""


class Inputs(msgspec.Struct, frozen=True):
    """A folder of inputs, and what its two lists say."""

    folder: Path
    debs: dict[str, str]  # the SHA-256 of each file, whose name gives the package and its version
    wheels: list[str]  # requirements, each with its version and hashes

    def check(self) -> None:
        """Raise BadInput unless every package is the one listed."""
        for name, digest in self.debs.items():
            if not (self.folder / name).is_file() or sha256_of(self.folder / name) != digest:
                raise BadInput(
                    f"{self.folder / name} is missing, or is not the file that {SUMS} lists.",
                    f"Put the package with SHA-256 {digest} there. Debian's snapshots keep it.",
                )


def read_inputs(folder: Path) -> Inputs:
    """Read the lists in a folder that `download` filled."""
    debs = {found[2]: found[1] for found in _lines(folder / SUMS, _SUM)}
    wheels = [found[0] for found in _lines(folder / REQUIREMENTS, _PIN)]
    return Inputs(folder, dict(sorted(debs.items())), wheels)


def wanted_wheels() -> list[str]:
    """The runner's own requirements, at the versions that are installed beside it."""
    needs = map(Requirement, metadata.requires("enclave-runner") or ())
    names = (each.name for each in needs if not each.marker and each.name != "uv")
    return sorted(f"{name}=={metadata.version(name)}" for name in names)


def download(
    folder: Path, step: Callable[[str], None], sources: Path | None = None, backports: bool = False
) -> None:
    """Fill `folder` with Debian's newest packages, and pin the wheels."""
    if not (shutil.which("mmdebstrap") and _KEYRING.exists()):
        raise Unavailable(
            "A VM's image is made of Debian's packages, and this machine cannot fetch them.",
            "Install the means: sudo apt-get install mmdebstrap debian-archive-keyring",
        )
    listed = read_text(sources, MAX_LIST_BYTES, "apt's sources") if sources else ""
    step("Downloading Debian's packages for the VM's image")
    packages = " ".join(ROOT_PACKAGES + TOOL_PACKAGES)
    settings = {"SUITE": SUITE, "PACKAGES": packages, "BACKPORTS": "yes" if backports else ""}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = ["--quiet", "--mode=chrootless", "--variant=extract", "--architectures=amd64"]
        options += ["--skip=update,cleanup,check/chrootless", f"--setup-hook=set -e{_DOWNLOAD}"]
        options += ['--aptopt=APT::Sandbox::User "root"']  # no other user can enter the cache
        done = subprocess.run(
            ["mmdebstrap", *options, "--", SUITE, f"{scratch}/apt", *(["-"] if sources else [])],
            env={**os.environ, **settings},
            input=listed.encode(),
            capture_output=True,
        )
        if done.returncode:
            raise Unavailable(
                f"Debian's packages cannot be downloaded. apt says:\n{_apt_errors(done.stderr)}",
                "Check that this machine reaches Debian's mirrors, or give --sources FILE.",
            )
        for deb in Path(scratch, "apt/var/cache/apt/archives").glob("*.deb"):
            deb.rename(folder / deb.name)
    sums = [f"{sha256_of(deb)}  {deb.name}\n" for deb in sorted(folder.glob("*.deb"))]
    (folder / SUMS).write_text("".join(sums))
    words = [*COMPILE, "-", "--generate-hashes", *_TARGET]
    pins = _uv(folder).run(words, wanted_wheels(), "The wheels cannot be resolved", CHECK_INDEX)
    (folder / REQUIREMENTS).write_text(pins)


def _apt_errors(output: bytes) -> str:
    """apt's own errors and warnings, without mmdebstrap's quotation of our script."""
    lines = without_credentials(output.decode(errors="replace")).splitlines()
    own = [line for line in lines if line[:2] in ("E:", "W:") and "set -e" not in line]
    return "\n".join(own[:_ERRORS_SHOWN])[:MAX_MESSAGE]


def install_wheels(inputs: Inputs, target: Path) -> None:
    """Unpack the pinned wheels. uv refuses a file with another hash."""
    words = [*INSTALL, "--require-hashes", "-r", "-", "--link-mode=copy", f"--target={target}"]
    failure = "The image's wheels cannot be installed"
    _uv(target.parent).run([*words, *_TARGET], inputs.wheels, failure, CHECK_INDEX)


def _uv(folder: Path) -> Uv:
    return Uv(sys.executable, folder, os.environ, lambda _: None)


def _lines(path: Path, shape: re.Pattern[str]) -> list[re.Match[str]]:
    text = read_text(path, MAX_LIST_BYTES, "a list of the image's inputs").replace("\\\n", "")
    found = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if not (match := shape.fullmatch(line)):
            raise BadInput(
                f"{path} has a line that names no package by its hash: {line!r:.100}.",
                "Give the folder `inputs` that `enclave export vm` wrote.",
            )
        found.append(match)
    return found
