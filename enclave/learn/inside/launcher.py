"""The first script of a learning run. It stands in for the guest, and attests to nobody.

Its stdin is a socket to `enclave learn`, which sends the order and the real stdin, and is sent the
means to observe every process from here on.
"""

import ctypes
import errno
import json
import os
import shutil
import socket
import struct
import sys
from typing import Any

_SECCOMP, _SET_FILTER = 317, 1
_NEW_LISTENER, _WAIT_KILLABLE = (
    8,
    32,
)  # the second, from Linux 5.19, keeps signals from failing calls
_COPIED = (os.path.isfile, os.path.isdir, os.path.islink)


def _copy(source: str, target: str, mounted: list[str]) -> None:
    def skipped(folder: str, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if f"{target}{folder.removeprefix(source)}/{name}" in mounted
            or not any(test(f"{folder}/{name}") for test in _COPIED)
        ]

    shutil.copytree(source, target, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def _listen(program: bytes) -> int:
    """Load the filter, and return the descriptor at which its system calls wait for an answer."""
    call, code = ctypes.CDLL(None, use_errno=True).syscall, ctypes.create_string_buffer(program)
    whole = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        listener: int = call(*map(ctypes.c_long, (_SECCOMP, _SET_FILTER, flags)), whole)
        if listener >= 0 or ctypes.get_errno() != errno.EINVAL:
            break
    if listener < 0:
        raise OSError(f"this kernel cannot report system calls: {os.strerror(ctypes.get_errno())}")
    return listener


def _prepare(channel: socket.socket) -> tuple[dict[str, Any], int]:
    _, [stdin], _, _ = socket.recv_fds(channel, 1, 1)
    with channel.makefile("rb") as stream:
        order = json.load(stream)
    for source, target in order["copies"]:
        _copy(source, target, order["mounted"])
    for path, value in order["files"].items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(bytes.fromhex(value))
    # A socket stays in this network namespace, whoever holds it.
    lent = [socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).detach()]
    for family, count in order["sockets"]:
        try:
            lent += [socket.socket(family).detach() for _ in range(count)]
        except OSError as error:
            if error.errno != errno.EAFNOSUPPORT:
                raise
    lent.insert(0, _listen(bytes.fromhex(order["filter"])))
    socket.send_fds(channel, [b"\0"], lent)
    for descriptor in lent:
        os.close(descriptor)
    return order, stdin


def main() -> None:
    """Boot as the guest does, and become the agent."""
    importer = __import__("_enclave_importer")
    importer.install()
    folders = {layer.name: root for root, layer in importer.roots if layer}
    sys.path[:] = [folders["guest"], *sys.path, folders["packages"]]
    from enclave.contract import layout
    from enclave.guest.child import replace
    from enclave.guest.main import _become_agent

    with open(layout.CONFIG, "rb") as file:
        config = json.load(file)
    with socket.socket(fileno=os.dup(0)) as channel:
        try:
            order, stdin = _prepare(channel)
        except OSError as error:
            channel.sendall(str(error).encode(errors="replace"))
            raise SystemExit(125) from None
    replace(0, stdin)
    variables = {name.encode(): bytes.fromhex(value) for name, value in order["env"].items()}
    try:
        _become_agent(config, order["args"], variables, None)
    except (
        PermissionError
    ) as error:  # it told its supervisor of a crash, and here that is process 1
        raise error.__context__ or error from None


if __name__ == "__main__":
    main()
