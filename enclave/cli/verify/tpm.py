"""`enclave verify tpm`: judge a TPM quote offline."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from attest.base.files import read_limited
from attest.errors import BadInput, Refused
from attest.tpm import Pcrs, load_attestation_key, replay_event_log, verify_tpm_quote
from attest.tpm.pcr_files import MAX_PCR_FILE_BYTES, read_pcrs
from attest.tpm.quote import framed_signature, parse_tpm_quote
from attest.tpm.structures import MAX_STRUCTURE_BYTES, PCR_COUNT, without_size_prefix
from attest.tpm.tool_files import read_key_file, read_printed
from enclave.cli.verify.common import MAX_EVIDENCE_BYTES, read_binary, unreadable_is_bad_input
from enclave.cli.verify.eventlog import report


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the quote, and all that it is checked against."""
    parser.add_argument("quote", type=Path, metavar="FILE", help="TPMS_ATTEST: raw, hex or base64")
    for option, summary in {
        "--signature": "TPMT_SIGNATURE, or a plain signature: raw, hex or base64",
        "--ak": "the attestation key that you trust: PEM, DER, or as tpm2-tools saves it",
        "--pcrs": "{bank: {index: hex}} as JSON, or as tpm2_quote or tpm2_pcrread gives them",
    }.items():
        parser.add_argument(option, type=Path, metavar="FILE", required=True, help=summary)
    parser.add_argument(
        "--nonce", metavar="HEX|FILE", required=True, help="your challenge; '' for none"
    )
    parser.add_argument("--eventlog", type=Path, metavar="FILE", help="the firmware's event log")
    parser.add_argument(
        "--moved-pcr",
        type=int,
        choices=range(PCR_COUNT),
        action="append",
        default=[],
        metavar="N",
        help="a PCR that was extended after boot: believe nothing that the log says of it",
    )
    parser.add_argument("--allow-sha1", action="store_true", help="believe SHA-1 evidence")


def run(arguments: argparse.Namespace) -> int:
    """Print the PCR values that the key signed, or raise Refused."""
    nonce = _nonce(arguments.nonce)
    saved_pcrs = read_limited(arguments.pcrs, MAX_PCR_FILE_BYTES, "the PCR values")
    log = read_binary(arguments.eventlog, "the event log") if arguments.eventlog else None
    message = _read(arguments.quote, "quoted", "the quote")
    signature = _read(arguments.signature, "sig", "the signature")
    with unreadable_is_bad_input():
        ak = load_attestation_key(read_key_file(read_binary(arguments.ak, "the attestation key")))
        pcrs = read_pcrs(saved_pcrs, _selection(message))
        if log is not None and arguments.moved_pcr:
            log = replay_event_log(log).without(arguments.moved_pcr)
        verified = verify_tpm_quote(
            message,
            framed_signature(signature, message, ak),
            ak=ak,
            nonce=nonce,
            pcrs=pcrs,
            event_log=log,
            allow_sha1=arguments.allow_sha1,
        )
    signed = _names(verified.pcrs)
    ignored = [name for name in _names(pcrs) if name not in signed]
    logged = _names(replay_event_log(log).pcrs) if log else []
    explained = [name for name in signed if name in logged]
    reason = "The key signed these PCR values"
    reason += " and the nonce." if nonce else ". With no nonce, the quote may be of any age."
    if explained:
        reason += f" The event log explains {', '.join(explained)}."
    if ignored:
        reason += f" NOT verified, and left out: {', '.join(ignored)}."
    details = {"nonce": nonce.hex(), "unverified_pcrs": ignored, "explained_pcrs": explained}
    report(reason, verified.pcrs, verified.secure_boot, details, as_json=arguments.json)
    return 0


def _read(path: Path, field: str, what: str) -> bytes:
    return read_printed(read_limited(path, MAX_EVIDENCE_BYTES, what), field, what)


def _selection(message: bytes) -> list[tuple[str, int]]:
    with suppress(Refused):  # the verifier says what is wrong with it, signature first
        return parse_tpm_quote(without_size_prefix(message)).selection
    return []


def _names(pcrs: Pcrs) -> list[str]:
    return [f"{bank}:{index}" for bank, values in pcrs.items() for index in values]


def _nonce(text: str) -> bytes:
    try:
        return bytes.fromhex(text.strip().lower().removeprefix("0x").replace(":", ""))
    except ValueError:
        if os.path.isfile(text):  # as `tpm2_quote -q` takes it: byte for byte
            return read_limited(Path(text), MAX_STRUCTURE_BYTES, "the nonce")
        raise BadInput(
            f"--nonce {text[:80]!r} is not hex, nor a file.",
            "Write two digits for each byte, as in 09af.",
        ) from None
