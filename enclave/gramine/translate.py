"""From a bundle to its Gramine manifest. Pure, and all data: no text is ever pasted into syntax.

docs/gramine.md explains each key.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from attest.errors import BadInput
from enclave.bundle import index
from enclave.bundle.index import FOLDER, Entry, is_within
from enclave.bundle.stage import launch_command
from enclave.config import BundleConfig, Limits, Sgx
from enclave.gramine import places
from enclave.guest import importer, layout

__all__ = ["FORMAT", "enclave_size", "enclave_threads", "translate"]

# Raise it when the same bundle would get another manifest.
FORMAT = 2

_MIB = 2**20
DEFAULT_SIZE = 1024 * _MIB
DEFAULT_SIZE_WITH_EDMM = 64 * 1024 * _MIB  # address space; pages are added as they are used
OWN_MEMORY = 256 * _MIB  # for Gramine, mapped libraries and threads' stacks
DEFAULT_THREADS = 64
OWN_THREADS = 4  # three of Gramine's, and the one that renews the lease
MAX_DEFAULT_THREADS = 512
STACK = "4M"  # Gramine's 256K is too little for Python's recursion limit
OPEN_FILES = 4096
MAX_SIZE_WITHOUT_EDMM = 64 * 2**30
MAX_SIZE = 2**40
_BYTES_PER_THREAD = 2**19  # Gramine's own stacks and state for it, rounded up

_IN_MEMORY = ("/tmp", layout.SECRETS_FOLDER, importer.PRIVATE_MEMORY)  # noqa: S108
# Valid TOML that Gramine's parser refuses: three apostrophes, and an escape with lower-case hex.
_UNREADABLE = re.compile(r"'''|[\x01-\x07\x0b\x0e-\x1f\x7f]")
_BOOTSTRAP_SOURCE = re.compile(
    r"/usr/lib\w*/python[^/]+/(encodings/__init__|encodings/aliases|_enclave_importer)\.py"
)


def translate(
    config: BundleConfig, sgx: Sgx, entries: Iterable[Entry], gramine_files: Mapping[str, str]
) -> dict[str, Any]:
    """`gramine_files` is `Installation.files`. Every default of graminelibos is spelt out."""
    _check_size(config, sgx)
    covered = sorted(
        (entry for entry in entries if entry.path not in places.LAUNCH_FILES),
        key=lambda entry: entry.path,
    )
    sealed = [folder.path for folder in config.sealed]
    of_the_host = [f.path for f in config.files if f.mode != "measured" and not f.sealed]
    argv, environment = launch_command()
    glibc = f"{places.INSTALLATION}/{places.GLIBC}"
    trusted = {
        # Never opened. It puts every file of the bundle, listed here or not, into MRENCLAVE.
        index.INDEX_MEMBER: index.measure(index.encode_index(covered)),
        **{
            f"{places.INSTALLATION}/{name}": digest
            for name, digest in sorted(gramine_files.items())
            if is_within(name, places.GLIBC)
        },
        **{places.TREE + entry.path: entry.sha256 for entry in covered if _is_trusted(entry)},
    }
    allowed = [
        f"{places.MIRROR}/",
        *(places.TREE + entry.path for entry in covered if _is_pack(entry.path)),
        *(f"{places.HOST_FOLDERS}{path}/" for path in of_the_host),
    ]
    _check_names([*trusted, *allowed])
    return {
        "libos": {"entrypoint": layout.PYTHON},
        "loader": {
            "entrypoint": {
                "uri": f"file:{places.INSTALLATION}/{places.LIBRARY_OS}",
                "sha256": gramine_files[places.LIBRARY_OS],
            },
            "argv": argv,
            # glibc would reserve 64 MiB for each thread's arena, which a fork must then copy.
            "env": {**environment, "MALLOC_ARENA_MAX": "1"},
            "log_level": "error",
            "uid": layout.USER_ID,
            "gid": layout.USER_ID,
        },
        "fs": {
            "root": {"uri": f"file:{places.TREE}"},
            "start_dir": layout.AGENT_FOLDER,
            "mounts": [
                _mount(layout.GLIBC_FOLDER, glibc),
                _mount(importer.UNVERIFIED, places.MIRROR),
                *({"type": "tmpfs", "path": path} for path in (*_IN_MEMORY, *sealed)),
                *(_mount(path, places.HOST_FOLDERS + path) for path in of_the_host),
            ],
        },
        "sys": {
            "enable_sigterm_injection": True,
            "stack": {"size": STACK},
            "fds": {"limit": max(OPEN_FILES, config.limits.open_files or 0)},
        },
        "sgx": {
            "debug": False,
            "enable_stats": False,
            "remote_attestation": "dcap",
            "file_check_policy": "strict",
            "enclave_size": f"{enclave_size(sgx, config.limits) // _MIB}M",
            "max_threads": enclave_threads(sgx, config.limits),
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


def enclave_size(sgx: Sgx, limits: Limits) -> int:
    """In bytes. SGX demands a power of two."""
    if sgx.enclave_size:
        return sgx.enclave_size
    if sgx.edmm:
        wanted = max(DEFAULT_SIZE_WITH_EDMM, (limits.memory or 0) + OWN_MEMORY)
    else:
        wanted = limits.memory + OWN_MEMORY if limits.memory else DEFAULT_SIZE
    return 1 << (wanted - 1).bit_length()


def enclave_threads(sgx: Sgx, limits: Limits) -> int:
    if sgx.enclave_threads:
        return sgx.enclave_threads
    if sgx.edmm:
        return OWN_THREADS  # more are added on demand
    return min(limits.processes or DEFAULT_THREADS, MAX_DEFAULT_THREADS) + OWN_THREADS


def _check_size(config: BundleConfig, sgx: Sgx) -> None:
    size, threads = enclave_size(sgx, config.limits), enclave_threads(sgx, config.limits)
    largest = MAX_SIZE if sgx.edmm else MAX_SIZE_WITHOUT_EDMM
    if size > largest:
        raise BadInput(
            f"An enclave of {size >> 30} GiB is over the limit of {largest >> 30} GiB.",
            "Under [limits], lower `enclave_size`" + ("." if sgx.edmm else " or set edmm = true."),
        )
    if threads * _BYTES_PER_THREAD > size * 3 // 4:
        raise BadInput(
            f"{threads} threads leave too little of an enclave of {size >> 20} MiB.",
            "Under [limits], lower `enclave_threads` or raise `enclave_size`.",
        )


def _check_names(paths: Iterable[str]) -> None:
    if path := next(filter(_UNREADABLE.search, paths), None):
        raise BadInput(
            f"Gramine cannot read the name {'/' + path.partition('/')[2]!a} in its manifest.",
            "Rename it, with no control character and no three apostrophes in a row.",
        )


def _mount(path: str, source: str) -> dict[str, str]:
    return {"path": path, "uri": f"file:{source}"}


def _is_pack(path: str) -> bool:
    return is_within(path, importer.MODULES) and path.endswith(".pack")


def _is_trusted(entry: Entry) -> bool:
    """Gramine's start slows with each trusted file, so it gets those that native code may open.

    It refuses to open the others, which the guest serves to Python once it has verified them.
    """
    path = entry.path
    if entry.mode == FOLDER or _is_pack(path) or is_within(path, layout.GLIBC_FOLDER):
        return False
    installed = path.startswith(("/usr/lib", "/usr/local/lib", f"{layout.GUEST_FOLDER}/"))
    for_python = path.endswith((".py", ".pyi")) or ".dist-info/" in path
    return not (installed and for_python) or _is_read_before_the_importer(path)


def _is_read_before_the_importer(path: str) -> bool:
    """`python -O` has no use for the bytecode of these, and compiles their sources."""
    return path == layout.BOOT_SCRIPT or bool(_BOOTSTRAP_SOURCE.fullmatch(path))
