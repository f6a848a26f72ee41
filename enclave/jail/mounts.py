"""The jail's file tree, and the checks that keep a folder's contents from redirecting it."""

import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.contract.layout import SECRETS_FOLDER
from enclave.jail import init
from enclave.jail.spec import JailSpec, Mount

MAX_HIDDEN_SOCKETS = 256  # each is a mount, and up to four of bubblewrap's 9,000 arguments

_LONGEST_PATH = 2048  # bytes below a mount: bubblewrap must name it all within PATH_MAX
_MIB = 2**20
_TMP, _SHM = "/tmp", "/dev/shm"  # noqa: S108 (the jail's own)
_SCRATCH = {_TMP: 1024 * _MIB, _SHM: 256 * _MIB, SECRETS_FOLDER: 16 * _MIB}


def scratch_sizes(spec: JailSpec) -> dict[str, int]:
    """The size in bytes of each folder that the jail keeps in memory, by its path."""
    limits = spec.limits
    sizes = {**_SCRATCH, _TMP: limits.disk or _SCRATCH[_TMP]}
    sizes |= dict.fromkeys(spec.in_memory, limits.memory or spec.defaults.memory or _SCRATCH[_TMP])
    return {path: min(n, limits.memory or n, limits.disk or n) for path, n in sizes.items()}


def pin_mounts(spec: JailSpec, held: ExitStack) -> dict[Mount, int]:
    """Check each source and target, and hold the source open. Parents come first in the result."""
    targets = [*(mount.target for mount in spec.mounts), *spec.files]
    for target in targets:
        _check_target(target, targets)
    pinned = {}
    for mount in sorted(spec.mounts, key=lambda mount: mount.target):
        source = Path(os.path.realpath(mount.source)) if mount.trusted else mount.source.absolute()
        descriptor = _open_without_links(source, mount.target)
        held.callback(os.close, descriptor)
        if not mount.trusted and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            raise BadInput(f"Cannot mount {mount.target}: {source} is a unix socket.")
        pinned[msgspec.structs.replace(mount, source=source)] = descriptor
    # bubblewrap follows links on the way to a mount point, and creates what is missing.
    for target in targets:
        if above := [mount for mount in pinned if target.startswith(f"{mount.target}/")]:
            point = above[-1].source / target.removeprefix(f"{above[-1].target}/")
            os.close(_open_without_links(point, target))
    return pinned


def verify_mounts(pinned: Mapping[Mount, int], root: int) -> None:
    """bubblewrap mounts by name. Make sure that each name still led to what we had checked."""
    for mount, descriptor in pinned.items():
        mounted = os.stat(f".{mount.target}", dir_fd=root, follow_symlinks=False)
        if not os.path.samestat(mounted, os.fstat(descriptor)):
            raise Unavailable(
                f"{mount.source} was replaced while the jail started.",
                "Do not mount a folder from inside one that another agent is writing to.",
            )


def find_sockets(pinned: Iterable[Mount]) -> list[str]:
    """The paths, in the jail, of the unix sockets that are now in untrusted folders.

    A folder that could hold one unseen is listed whole, with a slash at its end.
    """
    found = (
        f"{mount.target}/{path}"
        for mount in pinned
        if not mount.trusted and mount.source.is_dir()
        for path in _sockets_below(mount)
    )
    sockets = list(itertools.islice(found, MAX_HIDDEN_SOCKETS + 1))
    if len(sockets) > MAX_HIDDEN_SOCKETS:
        raise BadInput(
            f"The mounted folders hold more than {MAX_HIDDEN_SOCKETS} unix sockets or closed "
            f"folders, such as {sockets[-1]!r}, and on this kernel each must be hidden.",
            "An earlier agent may have left them. To delete sockets: find FOLDER -type s -delete",
        )
    return sockets


def _check_target(target: str, targets: list[str]) -> None:
    if not target.startswith("/") or "\0" in target or {"", ".", ".."} & {*target.split("/")[1:]}:
        raise BadInput(f"Cannot mount at {target!r}.", "Give a plain absolute path, such as /data.")
    if targets.count(target) > 1:
        raise BadInput(f"Two things are mounted at {target}.", "Give each a path of its own.")
    hides = any(f"{own}/".startswith(f"{target}/") for own in (*_SCRATCH, "/proc", init.PATH))
    if hides or target.startswith("/proc/"):
        raise BadInput(f"The jail keeps {target} for itself.", "Choose another path.")


def _open_without_links(path: Path, target: str) -> int:
    """An agent may once have had any of these folders to write to, and left a link to another."""
    if "\0" in str(path):
        raise BadInput(f"Cannot mount {target}: the name of its source holds a NUL character.")
    descriptor = os.open("/", os.O_PATH)
    try:
        for depth, name in enumerate(path.parts[1:], start=2):
            parent = descriptor
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            if stat.S_ISLNK(os.fstat(descriptor).st_mode):
                raise BadInput(
                    f"Cannot mount {target}: {Path(*path.parts[:depth])} is a symbolic link, "
                    "which an agent could have left there.",
                    "If the link is yours, name the folder that it leads to.",
                )
        return os.dup(descriptor)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise BadInput(
            f"Cannot mount {target}: {path}: {error.strerror}.",
            "Create the folder, or name one that you can open.",
        ) from None
    finally:
        os.close(descriptor)


def _sockets_below(mount: Mount) -> Iterator[str]:
    """Relative paths. One that ends in a slash is a folder that could not be searched."""
    folders = [""]
    while folders:
        folder = folders.pop()
        if len(os.fsencode(folder)) > _LONGEST_PATH:
            yield folder
            continue
        path = f"{mount.source}/{folder}"
        try:
            with os.scandir(f"{path}.") as entries:  # the dot takes the right to enter it, too
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{entry.name}/")
                    elif not entry.is_file(follow_symlinks=False) and _is_socket(entry.path):
                        yield folder + entry.name
        except (FileNotFoundError, NotADirectoryError):
            continue  # gone
        except OSError as error:
            if not _can_be_entered(path, mount):
                continue
            if not folder:
                raise BadInput(
                    f"{mount.source} cannot be searched for unix sockets: {error.strerror}.",
                    "An earlier agent may have changed its mode. Make it readable to this user.",
                ) from None
            yield folder


def _can_be_entered(folder: str, mount: Mount) -> bool:
    """An agent can close a folder of its own to the search, and open it again in its next run."""
    return os.access(folder, os.X_OK) or (mount.writable and os.stat(folder).st_uid == os.geteuid())


def _is_socket(path: str) -> bool:
    return not os.path.islink(path) and Path(path).is_socket()
