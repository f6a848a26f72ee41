"""Just enough of RFC 1035 to answer a jail's look-ups. No query is ever passed on."""

import socket
import struct
from typing import NamedTuple

from attest.base.net.hosts import as_name
from enclave.events.network import ADDRESSES_ONLY, escaped

MAX_QUERY = 512

OK, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3

_HEADER = struct.Struct("!HHHHHH")
_RESPONSE, _OPCODE, _AUTHORITATIVE = 0x8000, 0x7800, 0x0400
_RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x0100, 0x0080
_IPV4_ADDRESS = b"\0\1\0\1"  # type A, class IN
_POINTER_TO_QUESTION = b"\xc0\x0c"
_MAX_LABEL = 63
_TTL = 3600

# A, CNAME, AAAA, SVCB and HTTPS. A client that finds none of the last four uses the first.
_FOR_CONNECTING = (1, 5, 28, 64, 65)
_NAME_THE_SERVERS = "Give the client each server's own name and port, and allow those"
_OTHER_RECORDS = {
    12: "a reverse look-up",
    15: f"an MX record. {_NAME_THE_SERVERS}",
    16: "a TXT record",
    33: f"an SRV record. {_NAME_THE_SERVERS}: for MongoDB, mongodb:// in place of mongodb+srv://",
}


class Query(NamedTuple):
    """A DNS query with one question."""

    id: int
    flags: int
    question: bytes
    name: str  # canonical if `is_host_name`, else escaped
    is_host_name: bool

    def why_unanswerable(self) -> str | None:
        """The reason, if it asks for a kind of record that only a real name server has."""
        kind = int.from_bytes(self.question[-4:-2])
        if kind in _FOR_CONNECTING:
            return None
        return ADDRESSES_ONLY + _OTHER_RECORDS.get(kind, "a record of this type")

    def reply(self, code: int, address: str | None = None) -> bytes:
        """Only a question for an IPv4 address gets `address`. Any other finds no record."""
        answer = b""
        if address and self.question.endswith(_IPV4_ADDRESS):
            answer = _POINTER_TO_QUESTION + _IPV4_ADDRESS + struct.pack("!IH", _TTL, 4)
            answer += socket.inet_aton(address)
        flags = _RESPONSE | _AUTHORITATIVE | _RECURSION_AVAILABLE | self.flags & _RECURSION_DESIRED
        return _HEADER.pack(self.id, flags | code, 1, bool(answer), 0, 0) + self.question + answer


def parse_query(packet: bytes) -> Query | None:
    """None for anything but a plain query with one question."""
    if len(packet) < _HEADER.size:
        return None
    query_id, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        return None
    labels, at = [], _HEADER.size
    while at < len(packet) and 0 < packet[at] <= _MAX_LABEL:
        labels.append(packet[at + 1 : at + 1 + packet[at]])
        at += 1 + packet[at]
    end = at + 1 + len(_IPV4_ADDRESS)
    if end > len(packet) or packet[at] != 0:
        return None
    # A dot within a label must not pass for one between labels.
    raw = b".".join(label.replace(b".", b"\\.") for label in labels)
    name = as_name(raw)
    return Query(query_id, flags, packet[_HEADER.size : end], name or escaped(raw), bool(name))
