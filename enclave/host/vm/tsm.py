"""SEV-SNP and TDX with no paravisor, by Linux's configfs-tsm.

The interfaces are those of Documentation/ABI/testing/configfs-tsm-report and, for RTMR3,
sysfs-devices-virtual-misc-tdx_guest.
"""

import os
import struct
from pathlib import Path

from attest.errors import Refused, Unavailable
from attest.evidence.runner import bundle_event, holds_only
from enclave.host.quotes import Evidence
from enclave.host.vm.hardware import NEW_VM, Hardware, device_errors

REPORTS = "sys/kernel/config/tsm/report"
RTMR3 = "sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384"
CCEL = "sys/firmware/acpi/tables/data/CCEL"

_HOST_DATA, _KEY_INFO = slice(0xC0, 0xE0), 0x48  # in an SEV-SNP report
# The GHCB specification's certificate table: a GUID, an offset and a length, until an empty entry.
_ENTRY = struct.Struct("<16sII")
_VEK_GUIDS = {  # by the report's SIGNING_KEY: the VCEK, and the VLEK
    0: bytes.fromhex("63da758de6644564adc5f4b93be8accd"),
    1: bytes.fromhex("a8074bc2a25a483eaae639c045a0b8a1"),
}


class SnpVm(Hardware):
    """The host fixed HOST_DATA at the launch. This refuses any other bundle."""

    tee = "snp"

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root
        with device_errors():
            self._first, self._first_vek = self._report(bytes(64))

    def uncertified_report(self) -> bytes:
        return b"" if self._first_vek else self._first

    def _fix(self, digest: bytes) -> None:
        # The driver has authenticated the report, under a key that it shares with the chip alone.
        if (named := self._first[_HOST_DATA]) != digest:
            raise Refused(
                "bundle-not-measured",
                f"The VM was launched for the bundle {named.hex()}, and given {digest.hex()}.",
                "Launch it with the bundle's measurement as its host-data.",
            )

    def _sign(self, report_data: bytes, bundle: bytes) -> Evidence:
        report, vek = self._report(report_data)
        return {"report": report, "vek": vek or self.vek}

    def _report(self, report_data: bytes) -> tuple[bytes, bytes]:
        """A report from VMPL 0, and its key's certificate if the host has loaded one."""
        inputs = {"privlevel": b"0", "inblob": report_data}
        report, table = _ask(self._root, "sev_guest", inputs, "outblob", "auxblob")
        wanted = _VEK_GUIDS.get(report[_KEY_INFO] >> 2 & 7)
        for guid, offset, size in _ENTRY.iter_unpack(
            table[: len(table) - len(table) % _ENTRY.size]
        ):
            if not any(guid):
                break
            if guid == wanted:
                return report, table[offset : offset + size]
        return report, b""


class TdxVm(Hardware):
    """The bundle is RTMR3's only event."""

    tee = "tdx"

    def __init__(self, root: Path) -> None:
        from attest.tpm.eventlog import replay_event_log  # slow to import, and only TDX needs it

        super().__init__()
        self._root = root
        if not (root / RTMR3).exists():
            raise Unavailable(
                "This kernel cannot extend RTMR3, so the trust domain cannot name its bundle.",
                "Make the image from Linux 6.16 or later.",
            )
        with device_errors():  # the file is the log's whole area, most of which is padding
            events = replay_event_log((root / CCEL).read_bytes()).events
        self._ccel = b"".join(event.raw for event in events)

    def _fix(self, digest: bytes) -> None:
        (self._root / RTMR3).write_bytes(bundle_event(digest, "sha384"))
        if not holds_only(digest, (self._root / RTMR3).read_bytes(), "sha384"):
            raise Refused("bundle-not-measured", "RTMR3 had been extended before.", NEW_VM)

    def _sign(self, report_data: bytes, bundle: bytes) -> Evidence:
        [quote] = _ask(self._root, "tdx_guest", {"inblob": report_data}, "outblob")
        return {"quote": quote, "ccel": self._ccel, "bundle": bundle}


def _ask(root: Path, provider: str, inputs: dict[str, bytes], *outputs: str) -> list[bytes]:
    """Each request has a folder of its own, so no other can change its inputs."""
    folder = root / REPORTS / os.urandom(8).hex()
    folder.mkdir()
    try:
        if (found := (folder / "provider").read_text().strip()) != provider:
            raise Unavailable(f"The kernel's reports are from {found}, and not from {provider}.")
        for name, value in inputs.items():
            (folder / name).write_bytes(value)  # the kernel takes a blob when its file is closed
        return [(folder / name).read_bytes() for name in outputs]
    finally:
        folder.rmdir()
