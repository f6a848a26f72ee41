"""A trust domain's registers, its event log and its quotes."""

import struct

from attest.errors import BadInput
from attest.evidence.runner import extended
from sim.sgx.platform import TEE_TCB_SVN, Platform

_REPORT = struct.Struct("<16s104xQ8x48s144x192s64s")  # sgx_report2_body_t
_DEBUG, _SEPT_VE_DISABLE = 1, 1 << 28
_NO_ACTION, _EVENT_TAG, _SHA384 = 0x03, 0x06, 0x0C
_QE_REPORT = 6
_SPEC_ID = b"Spec ID Event03\0" + struct.pack("<I4BIHHB", 0, 0, 2, 0, 2, 1, _SHA384, 48, 0)


class TrustDomain:
    """It begins with an MRTD, and four RTMRs of zeros."""

    def __init__(self, platform: Platform, mrtd: bytes, *, debug: bool = False) -> None:
        if len(mrtd) != 48:
            raise BadInput("An MRTD has 48 bytes.")
        self.platform, self.mrtd, self.debug = platform, mrtd, debug
        self.ccel = struct.pack("<II20xI", 1, _NO_ACTION, len(_SPEC_ID)) + _SPEC_ID
        self._events: list[list[bytes]] = [[], [], [], []]

    @property
    def rtmrs(self) -> list[bytes]:
        return [extended("sha384", *events) for events in self._events]

    def extend(self, rtmr: int, digest: bytes, *, logged: bool = True) -> None:
        """The firmware logs what it extends. A program in the guest does not."""
        self._events[rtmr].append(digest)
        if logged:
            self.ccel += struct.pack("<IIIH48sI", rtmr + 1, _EVENT_TAG, 1, _SHA384, digest, 0)

    def quote(self, report_data: bytes) -> bytes:
        """A version 4 quote. `report_data` is padded with zeros to 64 bytes."""
        if len(report_data) > 64:
            raise BadInput("Report data has at most 64 bytes.")
        attributes = _SEPT_VE_DISABLE | (_DEBUG if self.debug else 0)
        report = _REPORT.pack(TEE_TCB_SVN, attributes, self.mrtd, b"".join(self.rtmrs), report_data)
        signed = struct.pack("<HHI", 4, 2, 0x81) + self.platform.header[8:] + report
        key, qe = self.platform.certification[:64], self.platform.certification[64:]
        proof = self.platform.sign(signed) + key + struct.pack("<HI", _QE_REPORT, len(qe)) + qe
        return signed + struct.pack("<I", len(proof)) + proof
