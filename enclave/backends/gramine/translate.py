"""From a bundle to its Gramine manifest. Pure, and all data: no text is ever pasted into syntax.

docs/reference/gramine.md explains each key.
"""

import errno
import re
from collections.abc import Iterable, Mapping
from typing import Any

from attest.errors import BadInput
from enclave.backends.gramine import places
from enclave.backends.gramine.sizing import size_enclaves
from enclave.bundle import index
from enclave.bundle.index import FILE, FOLDER, Entry, is_within
from enclave.bundle.stage import launch_command
from enclave.config import BundleConfig, Sgx
from enclave.contract import layout
from enclave.guest import importer

# Raise it when the same bundle would get another manifest.
FORMAT = 5
OLDEST_FORMAT = 2

STACK = "4M"  # Gramine's 256K is too little for Python's recursion limit
OPEN_FILES = 4096
MAX_SERVED_BYTES = 4 * 2**20

# The host can fail a read of a trusted file, and glibc would then ask the host's resolver where
# `localhost` or another agent is. So the supervisor serves these.
_NAME_FILES = ("/etc/hosts", "/etc/nsswitch.conf")

# Valid TOML that Gramine's parser refuses: three apostrophes, and an escape with lower-case hex.
_UNREADABLE = re.compile(r"'''|[\x01-\x07\x0b\x0e-\x1f\x7f]")
_BOOTSTRAP_SOURCE = re.compile(
    r"/usr/lib\w*/python[^/]+/(encodings/__init__|encodings/aliases|_enclave_importer)\.py"
)


def translate(
    config: BundleConfig, sgx: Sgx, entries: Iterable[Entry], gramine_files: Mapping[str, str]
) -> dict[str, Any]:
    """Return the manifest, with each default spelt out. `gramine_files` is `Installation.files`."""
    sizing = size_enclaves(config, sgx)
    covered = sorted(
        (entry for entry in entries if entry.path not in index.LAUNCH_FILES),
        key=lambda entry: entry.path,
    )
    of_the_host = folders_of_the_host(config, "read", "write")
    in_memory = folders_in_memory(config)
    in_memory.insert(2, importer.PRIVATE_MEMORY)
    argv, environment = launch_command()
    glibc = f"{places.INSTALLATION}/{places.GLIBC}"
    # The shim takes the loader's place, so no trusted loader may lie beneath it. Format 2 has none.
    shim = places.TREE + places.SHIM_FILE
    has_shim = any(entry.path == places.SHIM_FILE for entry in covered)
    serves_data = not config.gramine or config.gramine.format >= 4
    # The shim has these under other numbers, and keeps loopback connections from the host.
    refused = [{"name": name, "return": -errno.EPERM} for name in ("bind", "connect")]
    guards_sockets = has_shim and (not config.gramine or config.gramine.format >= 5)
    trusted = {
        # Never opened. It puts every file of the bundle, listed here or not, into MRENCLAVE.
        index.INDEX_MEMBER: index.measure(index.encode_index(covered)),
        **{
            f"{places.INSTALLATION}/{name}": digest
            for name, digest in sorted(gramine_files.items())
            if is_within(name, places.GLIBC) and not (has_shim and name.endswith(places.LOADER))
        },
        **{
            places.TREE + entry.path: entry.sha256
            for entry in covered
            if _is_trusted(entry)
            and not (serves_data and _is_served(entry))
            and not (guards_sockets and entry.path in _NAME_FILES)
        },
    }
    allowed = [
        f"{places.MIRROR}/",
        *(places.TREE + entry.path for entry in covered if _is_pack(entry.path)),
        *(f"{places.HOST_FOLDERS}{path}/" for path in of_the_host),
    ]
    if name := next(filter(_UNREADABLE.search, [*trusted, *allowed]), None):
        raise BadInput(
            f"Gramine cannot read the name {'/' + name.partition('/')[2]!a} in its manifest.",
            "Rename it, with no control character and no three apostrophes in a row.",
        )
    return {
        "libos": {"entrypoint": layout.PYTHON},
        "loader": {
            "entrypoint": {
                "uri": f"file:{places.INSTALLATION}/{places.LIBRARY_OS}",
                "sha256": gramine_files[places.LIBRARY_OS],
            },
            "argv": argv,
            # glibc would reserve 64 MiB for each thread's arena, which a fork must then copy.
            "env": {**environment, **sizing.variables, "MALLOC_ARENA_MAX": "1"},
            "log_level": "error",
            "uid": layout.USER_ID,
            "gid": layout.USER_ID,
        },
        "fs": {
            "root": {"uri": f"file:{places.TREE}"},
            "start_dir": layout.AGENT_FOLDER,
            "mounts": [
                _mount(layout.GLIBC_FOLDER, glibc),
                *([_mount(f"{layout.GLIBC_FOLDER}/{places.LOADER}", shim)] if has_shim else []),
                _mount(importer.UNVERIFIED, places.MIRROR),
                *({"type": "tmpfs", "path": path} for path in in_memory),
                *(_mount(path, places.HOST_FOLDERS + path) for path in of_the_host),
            ],
        },
        "sys": {
            "enable_sigterm_injection": True,
            "stack": {"size": STACK},
            "fds": {"limit": descriptor_limit(config)},
            **({"debug__mock_syscalls": refused} if guards_sockets else {}),
        },
        "sgx": {
            "debug": False,
            "enable_stats": False,
            "remote_attestation": "dcap",
            "file_check_policy": "strict",
            "enclave_size": f"{sizing.size >> 20}M",
            "max_threads": sizing.threads,
            "edmm_enable": sgx.edmm,
            "use_exinfo": sgx.edmm,  # pages that are added on first use need the fault's address
            "isvprodid": sgx.product,
            "isvsvn": sgx.svn,
            "cpu_features": {
                **dict.fromkeys(("avx", "avx512", "amx"), "unspecified"),
                **dict.fromkeys(("mpx", "pkru"), "disabled"),
            },
            "allowed_files": [f"file:{path}" for path in allowed],
            "trusted_files": [
                {"uri": f"file:{path}", "sha256": digest} for path, digest in trusted.items()
            ],
        },
    }


def folders_in_memory(config: BundleConfig) -> list[str]:
    """The agent's folders that lie in enclave memory."""
    return ["/tmp", layout.SECRETS_FOLDER, *(each.path for each in config.sealed)]  # noqa: S108


def folders_of_the_host(config: BundleConfig, *modes: str) -> list[str]:
    """The unsealed folders that have one of these modes."""
    return [each.path for each in config.files if each.mode in modes and not each.sealed]


def descriptor_limit(config: BundleConfig) -> int:
    """How many descriptors Gramine gives each process."""
    return max(OPEN_FILES, config.limits.open_files or 0)


def _mount(path: str, source: str) -> dict[str, str]:
    return {"path": path, "uri": f"file:{source}"}


def _is_pack(path: str) -> bool:
    return is_within(path, importer.MODULES) and path.endswith(".pack")


def _is_served(entry: Entry) -> bool:
    """These come by the thousand, so the supervisor verifies each when native code opens it."""
    is_data = is_within(entry.path, "/usr/share") or "/node_modules/" in entry.path
    return is_data and entry.mode == FILE and entry.size <= MAX_SERVED_BYTES


def _is_trusted(entry: Entry) -> bool:
    """Gramine's start slows with each trusted file, so it gets those that native code may open.

    It refuses to open the others, which the guest serves to Python once it has verified them.
    """
    path = entry.path
    if entry.mode == FOLDER or _is_pack(path) or is_within(path, layout.GLIBC_FOLDER):
        return False
    installed = path.startswith(("/usr/lib", "/usr/local/lib", f"{layout.GUEST_FOLDER}/"))
    for_python = path.endswith((".py", ".pyi")) or ".dist-info/" in path
    # `python -O` has no use for the bytecode of these, and compiles them before the importer runs.
    read_first = path == layout.BOOT_SCRIPT or bool(_BOOTSTRAP_SOURCE.fullmatch(path))
    return not (installed and for_python) or read_first
