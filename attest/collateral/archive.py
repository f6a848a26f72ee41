"""The form in which collateral is stored, and carried to a broker that has no network."""

from collections.abc import Iterable

import msgspec

from attest.base.text import as_text
from attest.errors import BadInput, other_format
from attest.sgx import Collateral

FORMAT = 1
MAX_ARCHIVE_BYTES = 8 * 1024 * 1024


def write_archive(collaterals: Iterable[Collateral]) -> bytes:
    """Several families' collateral as one JSON file."""
    entries = [msgspec.Raw(collateral.to_json()) for collateral in collaterals]
    return msgspec.json.encode({"format": FORMAT, "collateral": entries}) + b"\n"


def read_archive(data: bytes) -> list[Collateral]:
    """Read what `write_archive` wrote, or a lone collateral.json. No signature is checked."""
    if len(data) > MAX_ARCHIVE_BYTES:
        raise BadInput(f"The collateral is larger than {MAX_ARCHIVE_BYTES:,} bytes.")
    text = as_text(data, "The collateral")
    try:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "format" not in members:
            return [Collateral.from_json(text)]
        version = msgspec.json.decode(members["format"], type=int)
        if version != FORMAT:
            raise other_format("The collateral", version, FORMAT)
        entries = msgspec.json.decode(members.get("collateral", b"null"), type=list[msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"Cannot read the collateral: {error}.",
            "Give a broker's export, or a collateral.json in dcap-qvl's format.",
        ) from None
    return [Collateral.from_json(bytes(entry)) for entry in entries]
