"""A stand-in for what Linux shows a confidential VM, as its Documentation/ABI describes that."""

import errno
import struct
from pathlib import PosixPath
from uuid import UUID

from enclave.host.vm.tsm import CCEL, REPORTS, RTMR3

VCEK, VLEK = "63da758d-e664-4564-adc5-f4b93be8accd", "a8074bc2-a25a-483e-aae6-39c045a0b8a1"
ASK = "4ab7b379-bbac-4fe4-a02f-05aef327c782"


def certificate_table(certificates):
    entries, offset = b"", 24 * (len(certificates) + 1)
    for guid, der in certificates.items():
        entries += UUID(guid).bytes + struct.pack("<II", offset, len(der))
        offset += len(der)
    return (entries + bytes(24) + b"".join(certificates.values())).ljust(16384, b"\0")


def snp_kernel(folder, vm, table=b""):
    def outputs(inblob, privlevel=b"1"):
        report = vm.chip.report(report_data=inblob, vmpl=int(privlevel), **vm.fields)
        return {"outblob": report, "auxblob": table}

    (folder / "sys/devices/platform/sev-guest").mkdir(parents=True)
    return _root(folder, "sev_guest", outputs)


def tdx_kernel(folder, domain, padding=b"\xff", size=512 * 1024):
    for path in (RTMR3, CCEL, "proc/cpuinfo"):
        (folder / path).parent.mkdir(parents=True)
    (folder / RTMR3).touch()
    (folder / CCEL).write_bytes(domain.ccel.ljust(size, padding))
    (folder / "proc/cpuinfo").write_text("flags\t\t: fpu tdx_guest vme\n")
    return _root(folder, "tdx_guest", lambda inblob: {"outblob": domain.quote(inblob)}, domain)


def _root(folder, provider, outputs, domain=None):
    (folder / REPORTS).mkdir(parents=True)

    class Root(PosixPath):
        requests = {}  # noqa: RUF012 (what was written in each report's folder)

        def mkdir(self):
            if not self.parent.is_dir():
                raise OSError(errno.ENOENT, "No such file or directory")
            self.requests[self] = {}

        def rmdir(self):
            del self.requests[self]

        def read_text(self):
            return f"{provider}\n" if self.name == "provider" else super().read_text()

        def write_bytes(self, data):
            if self.parent in self.requests:
                self.requests[self.parent][self.name] = data
            else:
                assert (self, len(data)) == (folder / RTMR3, 48)
                domain.extend(3, data, logged=False)

        def read_bytes(self):
            if self.parent in self.requests:
                return outputs(**self.requests[self.parent])[self.name]
            return domain.rtmrs[3] if self == folder / RTMR3 else super().read_bytes()

    return Root(folder)
