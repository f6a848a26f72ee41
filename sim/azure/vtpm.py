"""Makes a software TPM into the vTPM that Azure's paravisor gives its guest."""

import struct
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import rsa

from attest.tpm.structures import Reader, sized
from sim.azure.paravisor import snp_hcl_report
from sim.snp.chip import Chip
from sim.tpm.software import SoftwareTpm

_HCL_REPORT_INDEX, _AK_HANDLE = 0x01400001, 0x81000003
_OWNER, _ENDORSEMENT, _PLATFORM = 0x40000001, 0x4000000B, 0x4000000C
_EVICT_CONTROL, _NV_DEFINE_SPACE, _PCR_ALLOCATE = 0x120, 0x12A, 0x12B
_CREATE_PRIMARY, _NV_WRITE, _FLUSH_CONTEXT = 0x131, 0x137, 0x165
_RSA, _SHA1, _SHA256, _SHA384, _SHA512, _NULL, _RSASSA = 0x01, 0x04, 0x0B, 0x0C, 0x0D, 0x10, 0x14

# fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, noDA, restricted and sign.
_AK = struct.pack(">HHIHHHHHIH", _RSA, _SHA256, 0x50472, 0, _NULL, _RSASSA, _SHA256, 2048, 0, 0)
_MODULUS_BYTES = 256
_INDEX_ATTRIBUTES = 0x42060001  # ppWrite, ownerRead, authRead, noDA and platformCreate
_NV_CHUNK_BYTES = 1024


def manufacture(state_folder: Path, chip: Chip, paravisor: bytes) -> None:
    """Save a new vTPM, for which `chip` vouches in a report with that launch digest."""
    with SoftwareTpm(state_folder, persist=True) as tpm:
        key = create_ak(tpm)
        report = snp_hcl_report(
            key, lambda data: chip.report(measurement=paravisor, report_data=data)
        )
        store_report(tpm, report)
        # Firmware hashes all that it boots once for each bank, which is slow under emulation.
        banks = {_SHA1: 0, _SHA256: 0xFFFFFF, _SHA384: 0, _SHA512: 0}
        wanted = (struct.pack(">HB", bank, 3) + pcrs.to_bytes(3) for bank, pcrs in banks.items())
        tpm.command(_PCR_ALLOCATE, len(banks).to_bytes(4) + b"".join(wanted), _PLATFORM)


def create_ak(tpm: SoftwareTpm) -> rsa.RSAPublicKey:
    """Make the attestation key, at Azure's handle."""
    created = tpm.command(_CREATE_PRIMARY, sized(bytes(4)) + sized(_AK) + bytes(6), _ENDORSEMENT)
    reader = Reader(created, "malformed-response", "swtpm's response", limit=len(created))
    handle, _, public = reader.number(4), reader.number(4), reader.sized(2)
    tpm.command(_EVICT_CONTROL, _AK_HANDLE.to_bytes(4), _OWNER, handle)
    tpm.command(_FLUSH_CONTEXT, handle.to_bytes(4))
    return rsa.RSAPublicNumbers(65537, int.from_bytes(public[-_MODULUS_BYTES:])).public_key()


def store_report(tpm: SoftwareTpm, hcl_report: bytes) -> None:
    """Put the paravisor's report in its index, less the padding, for which swtpm has no room."""
    report = hcl_report.rstrip(b"\0")
    index = struct.pack(">IHIHH", _HCL_REPORT_INDEX, _SHA256, _INDEX_ATTRIBUTES, 0, len(report))
    tpm.command(_NV_DEFINE_SPACE, sized(b"") + sized(index), _PLATFORM)
    for offset in range(0, len(report), _NV_CHUNK_BYTES):
        chunk = sized(report[offset : offset + _NV_CHUNK_BYTES]) + offset.to_bytes(2)
        tpm.command(_NV_WRITE, chunk, _PLATFORM, _HCL_REPORT_INDEX)
