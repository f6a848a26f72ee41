"""Where a call would send a UDP datagram. Under Gramine, only the runner's two ports take one."""

import socket
import struct

from enclave.base.reserved import RESOLVER_ADDRESS
from enclave.contract import layout
from enclave.services.rehearsal.inspecting import as_int, open_file, read_memory
from enclave.services.rehearsal.tracing import Call

_RUNNER = socket.inet_aton(layout.RUNNER_ADDRESS[0])
_MAPPED_RUNNER = socket.inet_pton(socket.AF_INET6, f"::ffff:{layout.RUNNER_ADDRESS[0]}")
_PORTS = RESOLVER_ADDRESS[1], layout.RUNNER_ADDRESS[1]
_MESSAGE = struct.Struct("<Q56x")  # a `struct mmsghdr`, which begins with its address
_MAX_MESSAGES = 1024  # as many as the kernel takes


def sends_away(name: str, call: Call) -> bool:
    """For `connect`, `sendto`, `sendmsg` and `sendmmsg`."""
    descriptor, second, count, _, fifth, _ = call.arguments
    if name == "sendmmsg":
        length = _MESSAGE.size * min(as_int(count), _MAX_MESSAGES)
        addresses = [at for (at,) in _MESSAGE.iter_unpack(read_memory(call.thread, second, length))]
    elif name == "sendmsg":
        addresses = [int.from_bytes(read_memory(call.thread, second, 8), "little")]
    else:
        addresses = [second if name == "connect" else fifth]
    if not any(addresses) or not open_file(call.thread, descriptor).protocol.startswith(b"UDP"):
        return False
    return any(_leads_away(read_memory(call.thread, at, 24)) for at in addresses if at)


def _leads_away(address: bytes) -> bool:
    family = int.from_bytes(address[:2], "little")
    host = address[4:8] if family == socket.AF_INET else address[8:24]
    at_runner = host in (_RUNNER, _MAPPED_RUNNER)
    return family != socket.AF_UNSPEC and not (at_runner and int.from_bytes(address[2:4]) in _PORTS)
