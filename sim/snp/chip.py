"""A simulated SEV-SNP chip. Its key is in a file, so its reports prove nothing against the host.

A run may import this: keep X.509 and the verifier out of it.
"""

from collections.abc import Mapping
from functools import cached_property

import msgspec
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from attest.errors import BadInput
from sim.sgx.platform import FORMAT, load_stored

MIGRATE_MA, DEBUG = 1 << 18, 1 << 19
USUAL_POLICY = 0x30000  # SMT is allowed, and a reserved bit is always set

_CPUIDS = {"Milan": (0x19, 0x01, 1), "Genoa": (0x19, 0x11, 1), "Turin": (0x1A, 0x02, 1)}
_NO_MIGRATION_AGENT = b"\xff" * 32


class Chip(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """One processor at one TCB. Change a field, and its reports contradict its certificate."""

    format: int = FORMAT
    product: str
    chip_id: bytes  # empty if the host hides it
    tcb: dict[str, int]
    is_vlek: bool
    vek: bytes  # the certificate
    key: bytes  # the private scalar

    def __repr__(self) -> str:
        return f"Chip(chip_id={self.chip_id.hex()!r})"

    @classmethod
    def from_json(cls, data: bytes | str) -> "Chip":
        return load_stored(data, cls, "the simulated SEV-SNP chip")

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def report(
        self,
        *,
        measurement: bytes,
        report_data: bytes,
        host_data: bytes = bytes(32),
        id_key_digest: bytes = bytes(48),
        vmpl: int = 0,
        policy: int = USUAL_POLICY,
        launch_tcb: Mapping[str, int] | None = None,
        version: int = 3,
    ) -> bytes:
        """A signed ATTESTATION_REPORT. `report_data` is padded with zeros to 64 bytes."""
        sizes = len(measurement), len(id_key_digest), len(host_data)
        if sizes != (48, 48, 32) or len(report_data) > 64:
            raise BadInput("A digest has 48 bytes, host data 32, and report data at most 64.")
        body, tcb = bytearray(0x2A0), self._packed(self.tcb)
        for offset, value in {
            0x000: version.to_bytes(4, "little"),
            0x008: policy.to_bytes(8, "little"),
            0x030: vmpl.to_bytes(4, "little"),
            0x034: b"\x01",  # ECDSA on P-384
            0x038: tcb,
            0x048: b"\x04" if self.is_vlek else b"",
            0x050: report_data,
            0x090: measurement,
            0x0C0: host_data,
            0x0E0: id_key_digest,
            0x160: _NO_MIGRATION_AGENT,
            0x180: tcb,
            0x188: bytes(_CPUIDS[self.product]) if version >= 3 else b"",
            0x1A0: self.chip_id,
            0x1E0: tcb,
            0x1F0: self._packed(launch_tcb or self.tcb),
        }.items():
            body[offset : offset + len(value)] = value
        return self.sign(bytes(body))

    def sign(self, body: bytes) -> bytes:
        """The whole report with this signed part."""
        r, s = decode_dss_signature(self._key.sign(body, ec.ECDSA(hashes.SHA384())))
        return body + (r.to_bytes(72, "little") + s.to_bytes(72, "little")).ljust(512, b"\0")

    def _packed(self, tcb: Mapping[str, int]) -> bytes:
        if self.product == "Turin":
            first = [tcb["fmc"], tcb["bootloader"], tcb["tee"], tcb["snp"], 0, 0, 0]
        else:
            first = [tcb["bootloader"], tcb["tee"], 0, 0, 0, 0, tcb["snp"]]
        return bytes([*first, tcb["microcode"]])

    @cached_property
    def _key(self) -> ec.EllipticCurvePrivateKey:
        return ec.derive_private_key(int.from_bytes(self.key), ec.SECP384R1())
