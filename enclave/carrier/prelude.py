"""How the carrier starts, before any frame. It is so plain because no digest is fixed yet.

1. The host sends `MAGIC`.
2. The VM sends `MAGIC`, and a report from which the host can tell which chip it is on.
3. The host sends that chip's certificate, and the bundle's index. The index's digest is the
   bundle's measurement, and covers every byte that follows.
4. The host sends the contents of each file, in the index's order, with nothing between them.

The report, the certificate and the index each follow their length.
"""

import struct

MAGIC = b"enclave-carrier/1\n"
LENGTH = struct.Struct(">I")
MAX_EVIDENCE_BYTES = 16 * 1024  # of the report, and of the certificate

PORT_NAME = "enclave.carrier"  # of the virtio-serial port
TCP_PORT = 7070  # at which a VM that has no such port listens


def sized(data: bytes) -> bytes:
    """Bytes after their length."""
    return LENGTH.pack(len(data)) + data
