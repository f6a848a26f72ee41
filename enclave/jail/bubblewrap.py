"""Finds bubblewrap, writes its command line, and explains its refusals."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from attest.errors import Unavailable
from enclave.contract.layout import HOST_NAME, USER_ID
from enclave.jail import init
from enclave.jail.spec import Mount

OWN_FOLDERS_REMEDY = (
    "Run as the user who owns the folder, or open it to this one. "
    "In the jail, root has no rights to other users' files."
)

_OLDEST = (0, 5)
_OLDEST_KERNEL = (5, 11)
_SYSCTL = Path("/proc/sys")
_SWITCHES = {"user.max_user_namespaces": 15000, "kernel.unprivileged_userns_clone": 1}
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_INSTALL = "sudo apt-get install bubblewrap"
_APPARMOR_REMEDY = """\
Let bubblewrap alone make user namespaces:
  printf '%s\\n' 'abi <abi/4.0>,' 'profile bwrap {path} flags=(unconfined) {{' '  userns,' '}}' |
    sudo tee /etc/apparmor.d/bwrap
  sudo apparmor_parser -r /etc/apparmor.d/bwrap"""
_CONTAINER_REMEDY = """\
Run it outside the container, or start the container as an ordinary user with:
  --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
--security-opt systempaths=unconfined
docs/reference/export.md has the narrowest settings."""


class Bubblewrap(msgspec.Struct, frozen=True):
    """An installed `bwrap`."""

    path: str
    version: tuple[int, ...]

    @property
    def sizes_tmpfs(self) -> bool:
        return self.version >= (0, 7)

    def command(
        self,
        *,
        mounts: Iterable[Mount],
        files: Mapping[str, int],
        scratch: Mapping[str, int],
        hidden: Iterable[str],
        init_image: int,
        seccomp: int,
    ) -> list[str]:
        """The values of `files`, `init_image` and `seccomp` are descriptors to read from."""
        words: list[object] = [self.path, "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
        words += [f"--unshare-{kind}" for kind in ("user", "pid", "net", "ipc", "uts", "cgroup")]
        if self.version >= (0, 8):
            words += ["--disable-userns"]  # the seccomp filter refuses them too
        words += ["--uid", USER_ID, "--gid", USER_ID, "--hostname", HOST_NAME]
        words += ["--seccomp", seccomp]
        words += ["--perms", "0500", "--file", init_image, init.PATH]
        # /proc is read-only because root needs no capability to write to /proc/sys.
        words += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
        placed: list[tuple[str, list[object]]] = [
            (path, [*(["--size", size] if self.sizes_tmpfs else []), "--tmpfs", path])
            for path, size in scratch.items()
        ]
        for mount in mounts:
            option = "--dev-bind" if mount.device else "--bind" if mount.writable else "--ro-bind"
            placed.append((mount.target, [option, mount.source, mount.target]))
        for _, options in sorted(placed, key=lambda each: each[0]):  # parents first
            words += options
        for path, descriptor in files.items():
            words += ["--perms", "0444", "--ro-bind-data", descriptor, path]
        for path in hidden:
            if path.endswith("/"):
                words += ["--tmpfs", path[:-1], "--remount-ro", path[:-1]]
            else:
                words += ["--ro-bind", os.devnull, path]
        words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", init.PATH]
        return [str(word) for word in words]


def find_bubblewrap() -> Bubblewrap:
    """The `bwrap` on PATH. Raises Unavailable if it or the kernel cannot make a jail."""
    system = os.uname()
    if system.machine != "x86_64" or kernel_version() < _OLDEST_KERNEL:
        raise Unavailable(
            f"The jail cannot run on Linux {system.release} for {system.machine}.",
            "Use Linux 5.11 or later on x86-64.",
        )
    # Not `shutil.which`, whose imports cost as much as half a launch.
    paths = (os.path.join(folder, "bwrap") for folder in os.get_exec_path() if folder[:1] == "/")
    path = next((each for each in paths if os.access(each, os.X_OK)), None)
    if path is None:
        raise Unavailable(
            "bubblewrap (bwrap) is not on PATH, so nothing can be confined.",
            f"Install it: {_INSTALL}",
        )
    return _identify(os.path.realpath(path))


def kernel_version() -> tuple[int, ...]:
    """The running kernel's version, as up to three numbers."""
    return _version(os.uname().release)


def explain_failure(bubblewrap: Bubblewrap, stderr: str) -> Unavailable:
    """Find why bubblewrap gave up, from its `stderr` and this machine's settings."""

    def setting(name: str) -> str:
        path = _SYSCTL / name.replace(".", "/")
        return path.read_text().strip() if os.access(path, os.R_OK) else ""

    def because(cause: str, remedy: str) -> Unavailable:
        return Unavailable(f"Cannot confine the program: {cause} ({stderr}).", remedy)

    if re.search("source.*Permission denied", stderr):
        return because("a folder to mount is out of reach", OWN_FOLDERS_REMEDY)
    denied = r"namespace|[ug]id map|loopback|mount proc|make / slave|pivot_|hostname|not implem"
    if not re.search(denied, stderr):
        return because("bubblewrap failed", "Run `enclave doctor`.")
    for name, value in _SWITCHES.items():
        if setting(name) == "0":
            return because("user namespaces are switched off", f"Run: sudo sysctl {name}={value}")
    if "ENOSPC" in stderr:
        return because(
            "this user has no namespaces left",
            "Run fewer agents at once, or raise the user.max_*_namespaces settings with sysctl.",
        )
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        return because("this container forbids namespaces or mounts", _CONTAINER_REMEDY)
    if setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
        remedy = _APPARMOR_REMEDY.format(path=bubblewrap.path)
        return because("AppArmor restricts user namespaces, as on Ubuntu 24.04", remedy)
    return because("a container or security policy forbids namespaces", _CONTAINER_REMEDY)


@functools.cache
def _identify(path: str) -> Bubblewrap:
    try:
        answer = subprocess.run([path, "--version"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(f"{path} does not work: {error}", f"Reinstall it: {_INSTALL}") from None
    name = answer.stdout.decode(errors="replace").strip()
    if _version(name) < _OLDEST:
        raise Unavailable(f"{name} is too old for the jail.", f"Install 0.5 or later: {_INSTALL}")
    return Bubblewrap(path, _version(name))


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])
