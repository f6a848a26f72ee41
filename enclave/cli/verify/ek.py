"""`enclave verify ek`: judge the certificate of a TPM's endorsement key offline."""

import argparse
import hashlib
from pathlib import Path

from attest.base.files import read_limited
from attest.base.inputs import decode_binary, decode_certificates, decode_text
from attest.tpm import TpmPublic, VerifiedEk, verify_ek_certificate
from attest.tpm.certificate import without_nv_header
from enclave.cli.output import show, show_json
from enclave.cli.verify.common import parse_time, read_binary, unreadable_is_bad_input

MAX_FILE_BYTES = 4 * 1024 * 1024  # room for every vendor's certificates in one file

_REASONS = {
    "endorsement-key": "A trusted vendor certified this endorsement key.",
    "signing-key": "The certificate is trusted, but it is for a signing key, NOT an EK.",
    "authority": "The certificate is trusted, but it is a vendor's authority, NOT an EK.",
    "other": "The certificate is trusted, but it names another purpose: it is NOT for an EK.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the certificate, and the roots to judge it by."""
    parser.add_argument(
        "certificate",
        type=Path,
        metavar="FILE",
        help="PEM, DER, hex or base64; untrusted intermediates may follow it in the file",
    )
    parser.add_argument(
        "--roots",
        type=Path,
        metavar="FILE",
        action="append",
        required=True,
        help="the vendors' certificates that you trust, every one of them; may be repeated",
    )
    parser.add_argument(
        "--ek", type=Path, metavar="FILE", help="require it to certify this TPM2B_PUBLIC"
    )
    parser.add_argument("--at", metavar="ISO", help="judge as of this time (default: now)")
    parser.add_argument("--allow-sha1", action="store_true", help="believe SHA-1 signatures")


def run(arguments: argparse.Namespace) -> int:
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
    reason, fields = _REASONS[verified.role], _fields(verified)
    if arguments.json:
        show_json({"ok": True, "reason": reason, **fields})
        return 0
    show(f"OK. {reason}")
    for name, value in fields.items():
        if value:  # a name is the certificate's text, and may not start a line of its own
            show(f"  {name:<14}{' '.join(value.splitlines())}")
    return 0


def _certificates(path: Path, what: str) -> list[bytes]:
    data = read_limited(path, MAX_FILE_BYTES, what)
    if (text := decode_text(data)) is None or "-----BEGIN" not in text:
        data = without_nv_header(decode_binary(data, what))
    return decode_certificates(data, what)


def _fields(verified: VerifiedEk) -> dict[str, str]:
    return {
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
