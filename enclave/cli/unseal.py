"""`enclave unseal`"""

import argparse
import asyncio
from pathlib import Path

import msgspec

from attest.errors import BadInput
from attest.files import read_limited
from attest.identity import BrokerIdentity
from attest.receipts import MAX_RECEIPT_BYTES, Receipt
from enclave.cli.broker.common import connect, folder
from enclave.cli.output import say, show, show_json
from enclave.cli.seal import add_key_option, owner_key, tidy_up_on_sigterm
from enclave.guest.sealed.archive import CONSOLE
from enclave.home import state_folder
from enclave.sealed.files import output_name, sealed_files
from enclave.sealed.keys import OwnerKey
from enclave.sealed.opening import Origin, read_label, unseal

_ENDINGS = {
    "exited": "The agent exited with status {}",
    "raised": "The agent died of an exception",
    "terminated": "The agent was stopped, by SIGTERM or the time limit",
    "crashed": "The agent crashed with status {}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="FILE|DIR", help="a sealed file, or the folder that it is in")
    add("-o", "--output", type=Path, metavar="DIR", required=True, help="a new folder")
    add("--job", metavar="ID", help="for a run's output: the id that `job create` printed")
    add("--dev", action="store_true", help="it is from `run --dev`; of several, take the newest")
    add("--path", metavar="PATH", help="which output, if the job has several")
    add_key_option(parser)
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("the job's receipt, by default from your broker").add_argument
    add("--receipt", type=Path, metavar="FILE", help="take it from this file")
    add("--broker", type=Path, metavar="identity.json", help="who must have signed it")
    add("--dir", help="the broker's folder (default: broker, under ENCLAVE_HOME)")
    add("--admin", metavar="URL", help="its admin listener, in place of --dir")
    add("--credential", metavar="FILE", help="the credential for --admin")


def run(arguments: argparse.Namespace) -> int:
    tidy_up_on_sigterm()
    key = owner_key(arguments.key, create=False)
    origin = _origin(arguments, key)
    file = _file(arguments.source, origin, newest=arguments.dev)
    opened = unseal(file, arguments.output, key, origin)
    if arguments.json:
        show_json({"ok": True, **msgspec.to_builtins(opened), **_facts(origin)})
        return 0
    sender = f"{origin.path} of job {origin.receipt.observed.job}" if origin else "sealed by you"
    files = f"{opened.files:,} file{'s' * (opened.files != 1)}"
    show(f"Unsealed {files} into {arguments.output}: {sender}.")
    if origin:
        for remark in _remarks(origin.receipt):
            say(f"enclave: {remark}")
    for line in opened.left_out:
        say(f"enclave: warning: left out: {line}".replace("\n", "\\n"))
    if origin and (console := arguments.output / CONSOLE.decode()).is_dir():
        say(f"enclave: Its stdout and stderr are in {console}.")
    return 0


def _origin(arguments: argparse.Namespace, key: OwnerKey) -> Origin | None:
    job = arguments.job and arguments.job.strip().lower()
    if arguments.dev:
        from enclave.dev.sealing import origin_of

        job = job or str(read_label(_file(arguments.source, None, newest=True), key)[0].get("job"))
        origin = origin_of(state_folder(), job)
    elif job is not None:
        origin = Origin.of(job, *asyncio.run(_receipt_and_signer(arguments, job)))
    elif any(getattr(arguments, name) for name in ("receipt", "broker", "path", "dir", "admin")):
        raise BadInput(
            "A receipt needs --job, or an older run's output and receipt would pass too.",
            "Give the id that `enclave broker job create` printed, not one that the host names.",
        )
    else:
        return None
    return origin.at(arguments.path)


async def _receipt_and_signer(
    arguments: argparse.Namespace, job: str
) -> tuple[bytes, BrokerIdentity]:
    if arguments.receipt:
        receipt = read_limited(arguments.receipt, MAX_RECEIPT_BYTES, "the receipt")
        return receipt, BrokerIdentity.load(arguments.broker or folder(arguments) / "identity.json")
    async with connect(arguments) as admin:
        pinned = arguments.broker and BrokerIdentity.load(arguments.broker)
        return await admin.receipt(job), pinned or await admin.identify()


def _file(source: Path, origin: Origin | None, *, newest: bool) -> Path:
    if not source.is_dir():
        return source
    if origin:
        expected = source / output_name(origin.receipt.observed.job or "", origin.path or "")
        if expected.exists():
            return expected
    files = sealed_files(source)
    if not files or (len(files) > 1 and not newest):
        raise BadInput(
            f"{source} holds {len(files) or 'no'} sealed files.",
            "Name the file, or the job whose output you want with --job.",
        )
    return files[0]


def _facts(origin: Origin | None) -> dict[str, object]:
    if origin is None:
        return {"job": None}
    seen, signed = origin.receipt.observed, origin.receipt.asserted
    ending = {name: getattr(signed, name) for name in ("ending", "exit_status", "failures")}
    return {"job": seen.job, "path": origin.path, "simulated": seen.simulated, **ending}


def _remarks(receipt: Receipt) -> list[str]:
    signed = receipt.asserted
    remarks = [f"warning: {failure}".replace("\n", "\\n") for failure in signed.failures]
    if (signed.ending, signed.exit_status) != ("exited", 0):
        how = _ENDINGS[signed.ending].format(signed.exit_status)
        remarks.append(f"warning: {how}, so its files may be unfinished.")
    if receipt.observed.simulated:
        remarks.append("SIMULATED: the host of this run could read everything.")
    return remarks
