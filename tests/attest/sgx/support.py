"""Real quotes, and ways to make the simulator lie with good signatures."""

import json
import struct
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from attest.errors import Refused
from attest.sgx import Collateral
from attest.wire.keys import CURVE
from sim.sgx.platform import sign

NOW = datetime(2030, 6, 1, tzinfo=UTC)
MRENCLAVE = bytes(range(32))
REAL_SGX = "sgx-00606a000000-swhardeningneeded-automata"
REAL_TDX = "tdx-b0c06f000000-uptodate-dcap-qvl"
UNSAFE_ATTRIBUTES = [
    (0x04, "INIT"),
    (0x01, "MODE64BIT"),
    (0x15, "PROVISIONKEY"),
    (0x25, "EINITTOKEN_KEY"),
]


class Case(NamedTuple):
    folder: Path
    quote: bytes
    expected: dict
    collateral: Collateral | None
    at: datetime | None


def load_case(folder):
    expected = json.loads((folder / "expected.json").read_bytes())
    collateral = at = None
    if expected["at"]:
        collateral = Collateral.from_json((folder / "collateral.json").read_bytes())
        at = datetime.fromisoformat(expected["at"])
    return Case(folder, (folder / "quote.bin").read_bytes(), expected, collateral, at)


def quote_of(platform, **fields):
    return platform.quote(**{"mrenclave": MRENCLAVE, "report_data": b"hello", **fields})


def refusal(function, *args, **kwargs):
    with pytest.raises(Refused) as caught:
        function(*args, **kwargs)
    return caught.value


def flipped(data, offset, mask=0x01):
    return data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]


def mutated(data, random):
    """One of the ways in which bytes go wrong."""
    at = random.randrange(len(data))
    noise = random.randbytes(random.randint(1, 8))
    return random.choice(
        [
            flipped(data, at, 1 << random.randrange(8)),
            flipped(data, at, 1 << random.randrange(8)),
            data[:at] + noise + data[at + len(noise) :],
            data[:at] + b"\xff" * 4 + data[at + 4 :],
            data[:at] + noise + data[at:],
            data[:at] + data[at + len(noise) :],
            data[:at],
            data + noise,
        ]
    )


def signed_again(platform, quote, signed_length):
    key = ec.derive_private_key(int.from_bytes(platform.attestation_key), CURVE)
    signature = sign(key, quote[:signed_length])
    return quote[: signed_length + 4] + signature + quote[signed_length + 68 :]


def with_flags(platform, quote, flags):
    """The quote of the same enclave, had the host launched it with these attribute flags."""
    return signed_again(platform, quote[:96] + struct.pack("<Q", flags) + quote[104:], 432)


def amended(collateral, field, signer, change=lambda document: None, chain=None):
    """Collateral whose TCB info or QE identity was changed and then properly signed."""
    document = json.loads(getattr(collateral, field))
    change(document)
    text = json.dumps(document)
    fields = {field: text, f"{field}_signature": sign(signer.key, text.encode())}
    return replace(collateral, **fields, **({f"{field}_issuer_chain": chain} if chain else {}))


def tdx_evidence(vendor, platform, collateral):
    """A version 4 TDX quote that the platform really signed, and collateral to match."""
    report = bytearray(584)
    report[0:16] = bytes([3, 0] + [3] * 14)
    report[123] = 0x10  # SEPT_VE_DISABLE
    key, qe = platform.certification[:64], platform.certification[64:]
    proof = bytes(64) + key + struct.pack("<HI", 6, len(qe)) + qe
    signed = struct.pack("<HHI", 4, 2, 0x81) + platform.header[8:] + report
    quote = signed_again(platform, signed + struct.pack("<I", len(proof)) + proof, len(signed))

    def for_tdx(info):
        module = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
        info.update(id="TDX", tdxModule=module)
        for level, svns in zip(info["tcbLevels"], [report[:16], bytes(16)], strict=True):
            level["tcb"]["tdxtcbcomponents"] = [{"svn": svn} for svn in svns]

    signer = vendor.tcb_signer
    collateral = amended(collateral, "tcb_info", signer, for_tdx)
    return quote, amended(collateral, "qe_identity", signer, lambda qe: qe.update(id="TD_QE"))
