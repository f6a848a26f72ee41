"""`enclave verify tpm`: judge a TPM quote offline."""

import argparse
from pathlib import Path

from attest.errors import BadInput
from attest.files import read_limited
from attest.tpm import load_attestation_key, verify_tpm_quote
from attest.tpm.pcr_files import MAX_PCR_FILE_BYTES, read_pcrs
from enclave.cli.verify.eventlog import read_binary, report, unreadable_is_bad_input


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("quote", type=Path, metavar="FILE", help="TPMS_ATTEST: raw, hex or base64")
    for option, summary in {
        "--signature": "TPMT_SIGNATURE: raw, hex or base64",
        "--ak": "the attestation key that you trust: PEM, DER or TPM2B_PUBLIC",
        "--pcrs": "{bank: {index: hex}} as JSON, or the output of tpm2_pcrread",
    }.items():
        parser.add_argument(option, type=Path, metavar="FILE", required=True, help=summary)
    parser.add_argument("--nonce", metavar="HEX", required=True, help="your challenge; '' for none")
    parser.add_argument("--eventlog", type=Path, metavar="FILE", help="the firmware's event log")
    parser.add_argument("--allow-sha1", action="store_true", help="believe SHA-1 evidence")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    nonce = _nonce(arguments.nonce)
    pcrs = read_pcrs(read_limited(arguments.pcrs, MAX_PCR_FILE_BYTES, "the PCR values"))
    log = read_binary(arguments.eventlog, "the event log") if arguments.eventlog else None
    with unreadable_is_bad_input():
        verified = verify_tpm_quote(
            read_binary(arguments.quote, "the quote"),
            read_binary(arguments.signature, "the signature"),
            ak=load_attestation_key(read_binary(arguments.ak, "the attestation key")),
            nonce=nonce,
            pcrs=pcrs,
            event_log=log,
            allow_sha1=arguments.allow_sha1,
        )
    ignored = [
        f"{bank}:{index}"
        for bank, values in pcrs.items()
        for index in values
        if index not in verified.pcrs.get(bank, {})
    ]
    reason = "The key signed these PCR values"
    reason += " and the nonce." if nonce else ". With no nonce, the quote may be of any age."
    if arguments.eventlog:
        reason += " The event log agrees with them."
    if ignored:
        reason += f" NOT verified, and left out: {', '.join(ignored)}."
    details = {"nonce": nonce.hex(), "unverified_pcrs": ignored}
    report(reason, verified.pcrs, verified.secure_boot, details, as_json=arguments.json)
    return 0


def _nonce(text: str) -> bytes:
    try:
        return bytes.fromhex(text.strip().lower().removeprefix("0x").replace(":", ""))
    except ValueError:
        raise BadInput(
            f"--nonce {text[:80]!r} is not hex.", "Write two digits for each byte, as in 09af."
        ) from None
