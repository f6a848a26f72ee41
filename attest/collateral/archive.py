"""Several families' collateral as one JSON file, to store or to carry to an offline broker."""

from collections.abc import Iterable

import msgspec

from attest.base.text import as_text
from attest.errors import BadInput, other_format
from attest.sgx import Collateral
from attest.snp import AmdCollateral

MAX_ARCHIVE_BYTES = 8 * 1024 * 1024

_FORMAT = 1
_INTEL, _AMD = "collateral", "amd"  # the members that list each vendor's

AnyCollateral = Collateral | AmdCollateral


def write_archive(collaterals: Iterable[AnyCollateral]) -> bytes:
    """What `read_archive` and `read_amd_archive` read."""
    members: dict[str, list[msgspec.Raw]] = {_INTEL: []}
    for each in collaterals:
        member = _INTEL if isinstance(each, Collateral) else _AMD
        members.setdefault(member, []).append(msgspec.Raw(each.to_json()))
    return msgspec.json.encode({"format": _FORMAT, **members}) + b"\n"


def read_archive(data: bytes) -> list[Collateral]:
    """Intel's collateral in an archive, or a lone collateral.json. No signature is checked."""
    return [Collateral.from_json(entry) for entry in _entries(data)[0]]


def read_amd_archive(data: bytes) -> list[AmdCollateral]:
    """AMD's collateral in an archive. No signature is checked."""
    return [AmdCollateral.from_json(entry) for entry in _entries(data)[1]]


def _entries(data: bytes) -> tuple[list[bytes], list[bytes]]:
    if len(data) > MAX_ARCHIVE_BYTES:
        raise BadInput(f"The collateral is larger than {MAX_ARCHIVE_BYTES:,} bytes.")
    text = as_text(data, "The collateral")
    try:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "format" not in members:
            return [text.encode()], []
        version = msgspec.json.decode(members["format"], type=int)
        if version != _FORMAT:
            raise other_format("The collateral", version, _FORMAT)
        intel = msgspec.json.decode(members.get(_INTEL, b"null"), type=list[msgspec.Raw])
        amd = msgspec.json.decode(members.get(_AMD, b"[]"), type=list[msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"Cannot read the collateral: {error}.",
            "Give a broker's export, or a collateral.json in dcap-qvl's format.",
        ) from None
    return list(map(bytes, intel)), list(map(bytes, amd))
