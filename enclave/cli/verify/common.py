"""The options and files that several kinds of evidence share."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from attest.base.files import read_limited
from attest.base.inputs import decode_binary, decode_certificates
from attest.collateral import MAX_ARCHIVE_BYTES, read_archive
from attest.errors import BadInput, Refused
from attest.policy.keys import moment
from attest.sgx import Collateral, TcbRefused, UnverifiedQuote, parse_tcb_statuses
from attest.sgx.endorsements import authenticate
from attest.snp import AmdCollateral
from attest.tpm import MAX_EVENT_LOG_BYTES
from enclave.cli.subcommands import file_option, option, repeated

MAX_ROOT_BYTES = 512 * 1024
MAX_EVIDENCE_BYTES = 8 * MAX_EVENT_LOG_BYTES  # room for spaced-out hex in UTF-16

at_option = option("--at", "ISO", "judge as of this time (default: now)")
root_option = file_option(
    "--root", "trust this simulated root, PEM or DER, in place of the vendor's"
)
accept_tcb_option = repeated(
    "--accept-tcb",
    "any|STATUS,...",
    "the TCB statuses to accept (default: UpToDate); Revoked never is",
)


def accepted_tcb(arguments: argparse.Namespace) -> tuple[str, ...]:
    """The statuses that --accept-tcb names."""
    return parse_tcb_statuses(",".join(arguments.accept_tcb or ["UpToDate"]).strip(", ").split(","))


def tcb_remedy(refusal: TcbRefused, accepted: Sequence[str]) -> str:
    """The remedy for a refused TCB status, in terms of --accept-tcb."""
    setting = f"--accept-tcb {','.join([*accepted, refusal.tcb_status])}"
    return f"Update the platform, or weigh the advisories and pass {setting}."


def parse_time(text: str | None) -> datetime:
    """The time that --at gives, or now."""
    try:
        return datetime.now(UTC).replace(microsecond=0) if text is None else moment(text.upper())
    except BadInput as problem:
        raise BadInput(f"--at {text!r} is not a time.", problem.remedy) from None


def read_root(path: Path) -> bytes:
    """The one certificate in the file that --root names."""
    roots = decode_certificates(read_limited(path, MAX_ROOT_BYTES, "the root"), "the root")
    if len(roots) != 1:
        raise BadInput(f"{path} holds {len(roots)} certificates.", "Give the root alone.")
    try:
        x509.load_der_x509_certificate(roots[0])
    except (ValueError, x509.InvalidVersion) as error:
        raise BadInput(f"Cannot read the root in {path}: {error}.") from None
    return roots[0]


def read_binary(path: Path, what: str, limit: int = MAX_EVIDENCE_BYTES) -> bytes:
    """A file's bytes, whether it holds them raw, as hex, as base64 or as PEM."""
    return decode_binary(read_limited(path, limit, what), what)


def read_intel_collateral(path: Path | None, claimed: UnverifiedQuote, root: bytes) -> Collateral:
    """The collateral for a quote's platform, from a collateral.json or an export."""
    if path is None:
        raise BadInput("Nothing can be verified without collateral.", "Add --collateral FILE.")
    choices = read_archive(read_limited(path, MAX_ARCHIVE_BYTES, "the collateral"))
    if len(choices) == 1:
        return choices[0]
    for collateral in choices:
        if authenticate(collateral, root).family == claimed.family:
            return collateral
    raise Refused("no-collateral", f"{path} has no collateral for {claimed.family}.")


def read_amd_collateral(chain: Path, crl: Path) -> AmdCollateral:
    """What AMD's key service calls `cert_chain` and `crl`."""
    files = {"AMD's chain": chain, "AMD's CRL": crl}
    return AmdCollateral.from_files(*(read_limited(files[n], MAX_ROOT_BYTES, n) for n in files))


@contextmanager
def unreadable_is_bad_input() -> Iterator[None]:
    """A broker refuses evidence that it cannot parse. Here, it is more likely the wrong file."""
    try:
        yield
    except Refused as refusal:
        if refusal.code.startswith("malformed-"):
            raise BadInput(refusal.cause, refusal.remedy) from None
        raise
