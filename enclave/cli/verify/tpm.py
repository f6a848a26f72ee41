"""`enclave verify tpm`, `eventlog` and `ek`: judge a TPM's evidence offline."""

import argparse
import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from attest.base.files import read_limited
from attest.base.inputs import decode_binary, decode_certificates, decode_text
from attest.errors import BadInput, Refused
from attest.tdx import UnverifiedCcel, is_ccel, replay_ccel
from attest.tpm import (
    Pcrs,
    TpmPublic,
    load_attestation_key,
    replay_event_log,
    verify_ek_certificate,
    verify_tpm_quote,
)
from attest.tpm.certificate import without_nv_header
from attest.tpm.eventlog import UnverifiedEventLog
from attest.tpm.pcr_files import MAX_PCR_FILE_BYTES, pcrs_to_json, read_pcrs
from attest.tpm.quote import VerifiedTpmQuote, framed_signature, parse_tpm_quote
from attest.tpm.structures import MAX_STRUCTURE_BYTES, PCR_COUNT, without_size_prefix
from attest.tpm.tool_files import read_key_file, read_printed
from enclave.cli.output import show, show_json
from enclave.cli.subcommands import command, file_option, flag, option, repeated
from enclave.cli.verify.common import (
    MAX_EVIDENCE_BYTES,
    at_option,
    parse_time,
    read_binary,
    unreadable_is_bad_input,
)

MAX_CERTIFICATES_BYTES = 4 * 1024 * 1024  # room for every vendor's certificates in one file

_REASONS = {
    "endorsement-key": "A trusted vendor certified this endorsement key.",
    "signing-key": "The certificate is trusted, but it is for a signing key, NOT an EK.",
    "authority": "The certificate is trusted, but it is a vendor's authority, NOT an EK.",
    "other": "The certificate is trusted, but it names another purpose: it is NOT for an EK.",
}
_Boot = UnverifiedEventLog | VerifiedTpmQuote
_required = partial(file_option, required=True)
_SECURE_BOOT = {True: "on", False: "off", None: "not known"}


@command("tpm", "a TPM quote, against its key, nonce and PCR values")
@file_option("quote", "TPMS_ATTEST: raw, hex or base64")
@_required("--signature", "TPMT_SIGNATURE, or a plain signature: raw, hex or base64")
@_required("--ak", "the attestation key that you trust: PEM, DER, or as tpm2-tools saves it")
@_required("--pcrs", "{bank: {index: hex}} as JSON, or as tpm2_quote or tpm2_pcrread gives them")
@option("--nonce", "HEX|FILE", "your challenge; '' for none", required=True)
@file_option("--eventlog", "the firmware's event log")
@repeated(
    "--moved-pcr",
    "N",
    "a PCR that was extended after boot: believe nothing that the log says of it",
    type=int,
    choices=range(PCR_COUNT),
    default=[],
)
@flag("--allow-sha1", "believe SHA-1 evidence")
def _tpm(arguments: argparse.Namespace) -> None:
    """Print the PCR values that the key signed, or raise Refused."""
    nonce = read_nonce(arguments.nonce)
    log = read_binary(arguments.eventlog, "the event log") if arguments.eventlog else None
    message, signature, pcrs = read_tpm_quote(arguments)
    with unreadable_is_bad_input():
        ak = load_attestation_key(read_key_file(read_binary(arguments.ak, "the attestation key")))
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
    _report(arguments, reason, verified, **details)


def read_tpm_quote(arguments: argparse.Namespace) -> tuple[bytes, bytes, Pcrs]:
    """What the files `quote`, `signature` and `pcrs` hold."""
    saved_pcrs = read_limited(arguments.pcrs, MAX_PCR_FILE_BYTES, "the PCR values")
    message = _read(arguments.quote, "quoted", "the quote")
    signature = _read(arguments.signature, "sig", "the signature")
    selection = []
    with suppress(Refused):  # the verifier says what is wrong with it, signature first
        selection = parse_tpm_quote(without_size_prefix(message)).selection
    return message, signature, read_pcrs(saved_pcrs, selection)


def _read(path: Path, field: str, what: str) -> bytes:
    return read_printed(read_limited(path, MAX_EVIDENCE_BYTES, what), field, what)


def _names(pcrs: Pcrs) -> list[str]:
    return [f"{bank}:{index}" for bank, values in pcrs.items() for index in values]


def read_nonce(text: str) -> bytes:
    """What --nonce gives: hex, or the name of a file."""
    try:
        return bytes.fromhex(text.strip().lower().removeprefix("0x").replace(":", ""))
    except ValueError:
        if os.path.isfile(text):  # as `tpm2_quote -q` takes it: byte for byte
            return read_limited(Path(text), MAX_STRUCTURE_BYTES, "the nonce")
        raise BadInput(
            f"--nonce {text[:80]!r} is not hex, nor a file.",
            "Write two digits for each byte, as in 09af.",
        ) from None


@command("eventlog", "replay a firmware event log into PCR values, or a CCEL into RTMRs")
@file_option("log", "raw, hex or base64")
def _eventlog(arguments: argparse.Namespace) -> None:
    with unreadable_is_bad_input():
        log = replay_event_log(data := read_binary(arguments.log, "the event log"))
        if is_ccel(log):
            _report_ccel(arguments, replay_ccel(data))
            return
    reason = (
        f"Replayed {len(log.events)} events. A log proves nothing alone: "
        "`enclave verify tpm --eventlog` holds it against a quote."
    )
    _report(arguments, reason, log, events=len(log.events), startup_locality=log.startup_locality)


def _report_ccel(arguments: argparse.Namespace, log: UnverifiedCcel) -> None:
    reason = (
        f"Replayed {len(log.events)} events of a trust domain's CCEL. A log proves nothing alone: "
        "`enclave verify quote --eventlog` holds it against a quote."
    )
    if arguments.json:
        show_json({"ok": True, "reason": reason, "events": len(log.events), "rtmrs": log.rtmrs})
        return
    show(f"OK. {reason}")
    for index, value in enumerate(log.rtmrs):
        show(f"  RTMR{index}: {value}")


def _report(arguments: argparse.Namespace, reason: str, boot: _Boot, **details: object) -> None:
    """Print a boot's state. `details` are for programs; `reason` tells people as much."""
    if arguments.json:
        state = {"secure_boot": boot.secure_boot, "pcrs": pcrs_to_json(boot.pcrs)}
        show_json({"ok": True, "reason": reason, **details, **state})
        return
    show(f"OK. {reason}\n  Secure Boot: {_SECURE_BOOT[boot.secure_boot]}")
    for bank, values in boot.pcrs.items():
        show(f"  {bank}:")
        for index, value in values.items():
            show(f"    {index:>2}: {value.hex()}")


@command("ek", "a TPM's endorsement certificate, against its vendor's roots")
@file_option(
    "certificate", "PEM, DER, hex or base64; untrusted intermediates may follow it in the file"
)
@file_option(
    "--roots",
    "the vendors' certificates that you trust, every one of them; may be repeated",
    action="append",
    required=True,
)
@file_option("--ek", "require it to certify this TPM2B_PUBLIC")
@at_option
@flag("--allow-sha1", "believe SHA-1 signatures")
def _ek(arguments: argparse.Namespace) -> None:
    """Print what the vendor certified, or raise Refused."""
    certificate, *intermediates = _certificates(arguments.certificate, "the EK certificate")
    with unreadable_is_bad_input():
        verified = verify_ek_certificate(
            certificate,
            roots=[root for path in arguments.roots for root in _certificates(path, "the roots")],
            intermediates=intermediates,
            ek=TpmPublic.parse(read_binary(arguments.ek, "the EK")) if arguments.ek else None,
            at=parse_time(arguments.at),
            allow_sha1=arguments.allow_sha1,
        )
    reason = _REASONS[verified.role]
    fields = {
        "role": verified.role,
        "subject": verified.subject,
        "issuer": verified.issuer,
        "root": verified.root,
        "serial": f"{verified.serial:X}",
        "not_before": verified.not_before.isoformat(),
        "not_after": verified.not_after.isoformat(),
        "key_sha256": hashlib.sha256(verified.spki).hexdigest(),
        **verified.tpm,
    }
    if arguments.json:
        show_json({"ok": True, "reason": reason, **fields})
        return
    show(f"OK. {reason}")
    for name, value in fields.items():
        if value:  # a name is the certificate's text, and may not start a line of its own
            show(f"  {name:<14}{' '.join(value.splitlines())}")


def _certificates(path: Path, what: str) -> list[bytes]:
    data = read_limited(path, MAX_CERTIFICATES_BYTES, what)
    if (text := decode_text(data)) is None or "-----BEGIN" not in text:
        data = without_nv_header(decode_binary(data, what))
    return decode_certificates(data, what)
