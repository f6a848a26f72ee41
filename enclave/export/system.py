"""What a base image would bring: programs, the libraries that they load, and /etc."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from attest.base.files import read_limited
from attest.errors import Unavailable
from enclave.backends.gramine.installation import Installation, find_signing_tool
from enclave.backends.gramine.places import SGX_PAL
from enclave.builder.libraries import LOADER_CACHE, Libraries, libraries_in, loader_cache
from enclave.builder.python import Interpreter
from enclave.bundle.layers import Layer
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.export import places
from enclave.export.oci import member
from enclave.guest.importer import HOOK_SETTINGS

MAX_ROOTS_BYTES = 8 * 2**20
ENVIRONMENT = {
    "PATH": "/usr/bin",
    "HOME": places.SCRATCH,
    "ENCLAVE_HOME": places.HOME,
    "SSL_CERT_FILE": layout.CA_BUNDLE,
}
# The folders and links that a layer cannot express.
SPECIAL_MEMBERS = (
    member(places.SCRATCH, 0o1777),
    member(places.HOME, 0o700, owner=places.USER_ID),
    # The loader's own search path, for the jail of `doctor`, which has no loader cache.
    member("/lib", 0o777, link=layout.GLIBC_FOLDER.lstrip("/")),
)

_ROOTS_FILES = (layout.CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt")
# Not parsed: distributions ship roots that OpenSSL takes and `cryptography` does not.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_COMMAND = f"""\
#!{layout.PYTHON} -I
import sys
from enclave.cli.main import main
sys.exit(main())
"""
_ETC = {
    "/etc/nsswitch.conf": "hosts: files dns\npasswd: files\ngroup: files\n",
    "/etc/passwd": "root:x:0:0::/:/nonexistent\n"
    f"enclave:x:{places.USER_ID}:{places.USER_ID}::{places.SCRATCH}:/nonexistent\n",
    "/etc/group": f"root:x:0:\nenclave:x:{places.USER_ID}:\n",
}

_GRAMINE = "/usr/lib/gramine"
_BINDINGS = "/usr/lib/python3/gramine-packages"  # `find_gramine` looks for such a folder


def add_host_tools(libraries: Libraries, config: BundleConfig) -> None:
    """Add the programs that a run starts, and the libraries that it loads by name."""
    # Each with its Debian package, for the error.
    programs = {"/usr/bin/bwrap": "bubblewrap", "/bin/true": "coreutils"}  # `true` for `doctor`
    loaded = {"libseccomp.so.2": "libseccomp2"}
    if config.tpm:
        loaded["libtss2-tcti-device.so.0"] = "libtss2-dev"
    if config.tpm and config.broker.simulated:
        programs |= {"/usr/bin/swtpm": "swtpm", "/usr/bin/rm": "coreutils"}
        loaded["libtss2-tcti-swtpm.so.0"] = "libtss2-dev"
    for path, package in programs.items():
        found = shutil.which(os.path.basename(path))
        if not found or not libraries.add_native(path, Path(found)):
            raise _lacking(os.path.basename(path), package)
    for name, package in loaded.items():
        if not libraries.add(name):
            raise _lacking(name, package)


def add_ca_roots(layer: Layer, interpreter: Interpreter) -> None:
    """Add this machine's CA certificates, for the relay's upstreams, Vault and collateral."""
    for path in map(Path, (*_ROOTS_FILES, interpreter.ca_file)):
        if path.is_file():
            pem = read_limited(path, MAX_ROOTS_BYTES, "the CA roots")
            layer.add(layout.CA_BUNDLE, b"\n".join(_CERTIFICATE.findall(pem)) + b"\n")
            return
    raise _lacking("a list of CA roots", "ca-certificates")


def finish(layer: Layer, interpreter: Interpreter, below: Sequence[Layer]) -> None:
    """Add the `enclave` command, /etc and the importer's settings to an image's last layer."""
    roots = {interpreter.guest_stdlib: "stdlib", interpreter.site_packages: "packages"}
    layer.add_roots(roots)
    layer.add(HOOK_SETTINGS, b"")
    layer.add(places.COMMAND, _COMMAND.encode(), executable=True)
    for path, text in _ETC.items():
        layer.add(path, text.encode())
    layer.add_folder(os.path.dirname(places.HOME))
    entries = [entry for each in (*below, layer) for entry in each.summary.entries]
    layer.add(LOADER_CACHE, loader_cache(libraries_in(entries)))


def add_gramine(
    layer: Layer, libraries: Libraries, gramine: Installation, present: Collection[str]
) -> None:
    """Add Gramine. `present` names the top-level packages that the image's Python already has."""
    for name in sorted({*gramine.files, "direct/libpal.so", SGX_PAL}):
        if (source := Path(gramine.folder, name)).exists():
            layer.add_file(f"{_GRAMINE}/{name}", source)
    for name in ("direct/loader", "sgx/loader"):
        if (source := Path(gramine.folder, name)).exists():
            libraries.add_native(f"{_GRAMINE}/{name}", source)
    script = f"#!{layout.PYTHON}\n".encode() + find_signing_tool().read_bytes().partition(b"\n")[2]
    layer.add("/usr/bin/gramine-sgx-sign", script, executable=True)
    for name, location in sorted(gramine.modules().items()):
        if name in present:
            continue
        for path, source in _sources(name, Path(location)):
            text = source.read_bytes()
            if name == "graminelibos":  # it records where it was installed
                text = text.replace(os.fsencode(gramine.folder), _GRAMINE.encode())
            layer.add(f"{_BINDINGS}/{path}", text)


def _sources(name: str, location: Path) -> Iterator[tuple[str, Path]]:
    """Native modules stay behind: they are optional speed-ups, built for another Python."""
    if location.name == "__init__.py":
        for source in sorted(location.parent.rglob("*.py")):
            yield f"{name}/{source.relative_to(location.parent)}", source
    elif location.suffix == ".py":
        yield location.name, location


def _lacking(what: str, package: str) -> Unavailable:
    return Unavailable(
        f"The image takes {what} from this machine, which has none that will do.",
        f"Install it: sudo apt-get install {package}",
    )
