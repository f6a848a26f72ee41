"""What a base image would bring: programs, the libraries that they load, and /etc."""

import os
import re
import shutil
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from attest.base.files import read_limited
from attest.errors import Unavailable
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


def special_members() -> Iterable[tarfile.TarInfo]:
    """Return the folders and links that a layer cannot express."""
    return (
        member(places.SCRATCH, 0o1777),
        member(places.HOME, 0o700, owner=places.USER_ID),
        # The loader's own search path, for the jail of `doctor`, which has no loader cache.
        member("/lib", 0o777, link=layout.GLIBC_FOLDER.lstrip("/")),
    )


def _lacking(what: str, package: str) -> Unavailable:
    return Unavailable(
        f"The image takes {what} from this machine, which has none that will do.",
        f"Install it: sudo apt-get install {package}",
    )
