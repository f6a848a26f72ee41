"""Computes the RTMRs that a direct boot by OVMF will leave, without booting. No I/O.

MRTD depends on the VMM's order of loading pages, and RTMR0 on its ACPI tables, so both are read
from a VM that is known to be good. Every argument here is a SHA-384 digest.
"""

import hashlib

from attest.evidence.vm import extended

_AFTER_KERNEL = (
    b"Calling EFI Application from Boot Option",
    bytes(4),  # the separator
    b"Exit Boot Services Invocation",
    b"Exit Boot Services Returned with Success",
)


def rtmr1(kernel_authenticode: bytes) -> bytes:
    """From the Authenticode hash of the kernel, as the VMM hands it to the firmware."""
    events = (hashlib.sha384(text).digest() for text in _AFTER_KERNEL)
    return extended("sha384", kernel_authenticode, *events)


def rtmr2(command_line: bytes, initrd: bytes) -> bytes:
    """From what Linux's EFI stub measures: its load options, in UTF-16, and then the initrd."""
    return extended("sha384", command_line, initrd)
