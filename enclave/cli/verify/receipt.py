"""`enclave verify receipt`: judge a run's receipt offline."""

import argparse
import hashlib
import re
from pathlib import Path

import msgspec

from attest.base.files import read_limited, sha256_of, write_whole
from attest.errors import BadInput, Refused
from attest.identity import BrokerIdentity
from attest.receipts import MAX_RECEIPT_BYTES, Expected, HeldFile, VerifiedReceipt, verify_receipt
from attest.sgx import TcbRefused
from attest.tees import TEES
from attest.tpm import load_attestation_key
from attest.tpm.pcr_files import pcrs_to_json
from attest.tpm.public import spki_of
from enclave.cli.main import REFUSED
from enclave.cli.output import RUN_FAILED, say, show, show_json
from enclave.cli.verify.common import (
    accepted_tcb,
    add_trust_options,
    read_binary,
    read_root,
    tcb_remedy,
    unreadable_is_bad_input,
)
from enclave.owner import receipt_text


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the receipt, whom to trust, and what the auditor expects it to name."""
    parser.epilog = (
        "The exit code is 0 for a run that succeeded, 1 refused, 2 unusable input, 3 authentic but "
        "the run failed."
    )
    parser.add_argument("receipt", type=Path, metavar="FILE")
    broker = parser.add_mutually_exclusive_group(required=True)
    broker.add_argument(
        "--broker", type=Path, metavar="FILE", help="the identity.json of the broker that you trust"
    )
    broker.add_argument(
        "--dev", action="store_true", help="trust this machine's development broker and its root"
    )
    add_trust_options(parser)
    code = parser.add_mutually_exclusive_group()
    code.add_argument("--bundle", type=Path, metavar="FILE", help="this must be what ran")
    code.add_argument("--measurement", metavar="HEX", help="or code with this measurement")
    for kind in ("input", "output"):
        parser.add_argument(
            f"--{kind}",
            action="append",
            default=[],
            metavar="[PATH=]FILE",
            help=f"a sealed file that must be the run's {kind}; may be repeated",
        )
    parser.add_argument("--job", metavar="ID", help="the run must be this job's")
    parser.add_argument("--ak", type=Path, metavar="FILE", help="this TPM key must have quoted")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page for people")


def run(arguments: argparse.Namespace) -> int:
    """Print the verdict, and write it as a page if --html asks."""
    accepted = accepted_tcb(arguments)
    broker, root = _trusted(arguments)
    simulated = broker.simulated or root not in (
        None,
        *(tee.verifier.vendor_root for tee in TEES.values()),
    )
    _require_replaceable(arguments.html)
    data = read_limited(arguments.receipt, MAX_RECEIPT_BYTES, "the receipt")
    outcome: VerifiedReceipt | Refused
    try:
        expected = _expected(arguments)
        outcome = verify_receipt(data, broker, root=root, accept_tcb=accepted, expected=expected)
    except TcbRefused as refusal:
        outcome = Refused(refusal.code, refusal.cause, tcb_remedy(refusal, accepted))
    except Refused as refusal:
        outcome = refusal
        if refusal.code == "simulated-evidence":
            remedy = "To check it as a rehearsal, pass the broker's simulated-root.pem as --root."
            outcome = Refused(refusal.code, refusal.cause, remedy)
    except BadInput as problem:
        if arguments.html:
            _write_page(arguments.html, Refused("bad-input", problem.cause), data, simulated)
        raise

    if arguments.html:
        _write_page(arguments.html, outcome, data, simulated)
    if arguments.json:
        show_json({"simulated": simulated} | _as_json(outcome))
    else:
        _describe(outcome, simulated)
    if isinstance(outcome, Refused):
        return REFUSED
    return RUN_FAILED if outcome.receipt.asserted.failed else 0


def _trusted(arguments: argparse.Namespace) -> tuple[BrokerIdentity, bytes | None]:
    root = read_root(arguments.root) if arguments.root else None
    if not arguments.dev:
        return BrokerIdentity.load(arguments.broker), root
    from enclave.base.home import state_folder
    from enclave.dev.home import DevelopmentHome
    from enclave.host.simulation import load_vendor

    folder = DevelopmentHome(state_folder()).broker
    if not folder.is_dir():
        raise BadInput(
            f"There is no development broker in {folder}.",
            "Use the ENCLAVE_HOME of the run, or pass --broker and --root.",
        )
    return BrokerIdentity.load(folder / "identity.json"), root or load_vendor(folder).root


def _expected(arguments: argparse.Namespace) -> Expected:
    measurement = manifest = ak = None
    if arguments.bundle:
        measurement, manifest = _measure(arguments.bundle)
    elif arguments.measurement is not None:
        measurement = arguments.measurement.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", measurement):
            raise BadInput("--measurement is not 64 hex digits.", "`enclave inspect` prints one.")
    if arguments.ak:
        with unreadable_is_bad_input():
            key = load_attestation_key(read_binary(arguments.ak, "the attestation key"))
        ak = spki_of(key)
    return Expected(
        job=arguments.job and arguments.job.strip().lower(),
        measurement=measurement,
        manifest_sha256=manifest,
        ak=ak,
        inputs=[_held(word) for word in arguments.input],
        outputs=[_held(word) for word in arguments.output],
    )


def _measure(path: Path) -> tuple[str, str]:
    from enclave.backends.measuring import read_bundle
    from enclave.contract.layout import CONFIG

    bundle = read_bundle(path)
    return bundle.measurement, next(each.sha256 for each in bundle.entries if each.path == CONFIG)


def _held(word: str) -> HeldFile:
    place, separator, name = word.partition("=")
    if not separator or Path(word).exists():
        place, name = "", word
    try:
        digest = sha256_of(Path(name).expanduser())
    except (OSError, RuntimeError) as error:
        raise BadInput(
            f"Cannot read {name}: {getattr(error, 'strerror', error)}.",
            "Give the sealed file, not the folder that it was made from or opened into.",
        ) from None
    return HeldFile(name, digest, place.rstrip("/") or None)


def _require_replaceable(page: Path | None) -> None:
    """A mistyped --html must not overwrite the auditor's evidence."""
    if page is None or not page.exists() or (page.is_file() and page.suffix in (".html", ".htm")):
        return
    raise BadInput(f"{page} exists and is not an .html file.", "Choose another name for --html.")


def _write_page(
    path: Path, outcome: VerifiedReceipt | Refused, receipt: bytes, simulated: bool
) -> None:
    from enclave.owner.receipt_page import receipt_page, refusal_page

    sha256 = hashlib.sha256(receipt).hexdigest()
    if isinstance(outcome, Refused):  # or an earlier page would go on saying "Verified"
        write_whole(path, refusal_page(outcome, sha256, simulated=simulated).encode())
    else:
        write_whole(path, receipt_page(outcome, sha256).encode())


def _as_json(outcome: VerifiedReceipt | Refused) -> dict[str, object]:
    if isinstance(outcome, Refused):
        words = {"reason": outcome.cause, "remedy": outcome.remedy}
        return {"ok": False, "code": outcome.code} | words
    receipt = msgspec.to_builtins(outcome.receipt)
    del receipt["observed_by_broker"]["evidence"], receipt["asserted_by_enclave"]["statement"]
    report = msgspec.structs.asdict(outcome.quote).items()
    tpm = outcome.tpm and {
        "pcrs": pcrs_to_json(outcome.tpm.pcrs),
        "secure_boot": outcome.tpm.secure_boot,
    }
    return {
        "ok": True,
        "run_failed": outcome.receipt.asserted.failed,
        "reason": receipt_text.verdict(outcome),
        "checks": [check._asdict() for check in receipt_text.checks(outcome)],
        "concerns": list(receipt_text.concerns(outcome)),
        "quote": {name: each.hex() if isinstance(each, bytes) else each for name, each in report},
        "tpm": tpm,
        **receipt,
    }


def _describe(outcome: VerifiedReceipt | Refused, simulated: bool) -> None:
    if simulated:
        show(f"SIMULATED: {receipt_text.SIMULATED}")
    if isinstance(outcome, Refused):
        say(f"enclave: refused: {outcome}")
        return
    lines = [
        f"{'FAILED' if outcome.receipt.asserted.failed else 'OK'}. {receipt_text.verdict(outcome)}"
    ]
    lines += [f"Attention: {concern}" for concern in receipt_text.concerns(outcome)]
    for check in receipt_text.checks(outcome):
        lines.append(f"  {'ok' if check.passed else '--'} {check.subject:<14} {check.detail}")
    for source in receipt_text.sources(outcome):
        lines.append(source.title)
        for name, values in source.facts.items():
            for number, value in enumerate(values or ["none"]):
                lines.append(f"  {'' if number else name:<17} {value}")
    for line in lines:
        show(line.replace("\n", "\\n"))
