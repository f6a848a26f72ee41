"""PCR values as people save them: our JSON, or what tpm2-tools print and write."""

import io
import json
import re
import struct
from collections.abc import Iterator, Sequence

from attest.base.inputs import decode_binary, decode_text
from attest.errors import BadInput, Refused
from attest.tpm.structures import BANKS, HASHES, PCR_COUNT, Pcrs, Reader

MAX_PCR_FILE_BYTES = 256 * 1024

_SHAPE = 'Write {"sha256": {"0": "HEX", "1": "HEX"}}, or save the output of `tpm2_pcrread`.'
_BANKS = {name.replace("_", ""): name for name in HASHES}
_INDEX = re.compile(r"(?:pcr)?([0-9]{1,2})")
_BANK_LINE = re.compile(r"([a-z][a-z0-9_-]+) *:")
_VALUE_LINE = re.compile(r"([0-9]+) *: *(\S+)")
_OTHER_LINE = re.compile(r"(quoted|alg|sig|calcdigest): \w+")  # the rest of tpm2_quote's output

# `tpm2_quote -o` writes C structures as they are in memory: a selection, then lists of digests.
_SELECTIONS = struct.Struct("<I128sI")
_SELECTION = struct.Struct("<HB4sx")
_DIGESTS = struct.Struct("<I528s")
_DIGEST = struct.Struct("<H64s")
_MAX_MARSHALED_BYTES = 16 * 1024

_Entry = tuple[str, str, object]  # bank, index and value, as they were written


class _Members(list[tuple[str, object]]):
    """A JSON object that keeps repeated names, so that a contradiction is noticed."""


def pcrs_to_json(pcrs: Pcrs) -> dict[str, dict[str, str]]:
    """PCR values as `{bank: {index: hex}}`."""
    return {
        bank: {str(index): value.hex() for index, value in values.items()}
        for bank, values in pcrs.items()
    }


def read_pcrs(data: bytes, quoted: Sequence[tuple[str, int]] = ()) -> Pcrs:
    """Read `{bank: {index: hex}}`, alone or as a `pcrs` member, or a file from tpm2-tools.

    A file of bare values names no PCR, so it is taken to hold those that are `quoted`, in order.
    """
    text = decode_text(data)
    if text is None:
        entries = _binary_entries(data, quoted)
    elif text.strip() and not re.search(r"[:{\[]", text):
        entries = _binary_entries(decode_binary(data, "the PCR values"), quoted)
    elif text.lstrip().startswith(("{", "[")):
        entries = _json_entries(text)
    else:
        entries = _listed_entries(text)
    pcrs: dict[str, dict[int, bytes]] = {}
    for entry in entries:
        bank, index, value = _interpret(*entry)
        if pcrs.setdefault(bank, {}).setdefault(index, value) != value:
            raise BadInput(f"PCR {bank}:{index} is given two different values.", "Keep one.")
    if not pcrs:
        raise BadInput("Found no PCR values in the file.", _SHAPE)
    return pcrs


def _json_entries(text: str) -> Iterator[_Entry]:
    try:
        document = json.loads(text, object_pairs_hook=_Members)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The PCR values are not valid JSON: {error}.", _SHAPE) from None
    if isinstance(document, _Members):
        document = dict(document).get("pcrs", document)
    for bank, values in _members(document):
        yield from ((bank, index, value) for index, value in _members(values))


def _members(value: object) -> _Members:
    if not isinstance(value, _Members):
        raise BadInput("The PCR values are not grouped by bank and then by index.", _SHAPE)
    return value


def _listed_entries(text: str) -> Iterator[_Entry]:
    bank = None
    for number, written in enumerate(text.splitlines(), 1):
        line = " ".join(written.partition("#")[0].lower().split())
        if heading := _BANK_LINE.fullmatch(line):
            bank = heading[1]
        elif bank and (entry := _VALUE_LINE.fullmatch(line)):
            yield bank, entry[1], entry[2]
        elif line not in ("", "---") and not _OTHER_LINE.fullmatch(line):  # YAML has that marker
            raise BadInput(f"Cannot read line {number} of the PCR values.", _SHAPE)


def _binary_entries(data: bytes, quoted: Sequence[tuple[str, int]]) -> Iterator[_Entry]:
    """The three forms of `--pcrs_format`: values, serialized and marshaled."""
    sizes = [HASHES[bank].digest_size for bank, _ in quoted]
    try:
        if len(data) == sum(sizes):
            places, values = quoted, list(map(io.BytesIO(data).read, sizes))
        else:  # both start with a small count, in opposite byte orders
            places, values = _serialized(data) if data[0] else _marshaled(data)
        for (bank, index), value in zip(places, values, strict=True):
            yield bank, str(index), value.hex()
    except (struct.error, LookupError, ValueError, Refused):
        cause = "The PCR values are neither text nor a file from `tpm2_quote -o`."
        if quoted:
            cause += f" The quoted PCRs alone take {sum(sizes):,} bytes, not {len(data):,}."
        raise BadInput(cause, _SHAPE) from None


def _serialized(data: bytes) -> tuple[Sequence[tuple[str, int]], list[bytes]]:
    banks, selections, _ = _SELECTIONS.unpack_from(data)
    places = [
        (BANKS[algorithm], index)
        for algorithm, width, bitmap in list(_SELECTION.iter_unpack(selections))[:banks]
        for index in range(8 * width)
        if bitmap[index // 8] >> index % 8 & 1
    ]
    values = [
        value[:size]
        for count, digests in _DIGESTS.iter_unpack(data[_SELECTIONS.size :])
        for size, value in list(_DIGEST.iter_unpack(digests))[:count]
    ]
    return places, values


def _marshaled(data: bytes) -> tuple[Sequence[tuple[str, int]], list[bytes]]:
    """A TPML_PCR_SELECTION, a count, and that many of TPML_DIGEST."""
    reader = Reader(data, "malformed-pcrs", "the PCR values", limit=_MAX_MARSHALED_BYTES)
    places = reader.selection()
    values = [reader.sized() for _ in range(reader.number(4)) for _ in range(reader.number(4))]
    reader.finish()
    return places, values


def _interpret(written_bank: str, written_index: str, value: object) -> tuple[str, int, bytes]:
    bank = _BANKS.get(re.sub("[-_]", "", written_bank.strip().lower()))
    if bank is None:
        raise BadInput(f"{written_bank[:40]!r} is not a PCR bank.", f"Use {', '.join(HASHES)}.")
    number = _INDEX.fullmatch(written_index.strip().lower())
    if number is None or (index := int(number[1])) >= PCR_COUNT:
        raise BadInput(f"{written_index[:40]!r} is not a PCR.", f"Use 0 to {PCR_COUNT - 1}.")
    digits = value.strip().lower().removeprefix("0x") if isinstance(value, str) else ""
    length = 2 * HASHES[bank].digest_size
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", digits):
        raise BadInput(f"The value of PCR {bank}:{index} is not {length} hex digits.", _SHAPE)
    return bank, index, bytes.fromhex(digits)
