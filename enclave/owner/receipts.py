"""How the owner gets the receipt for an output, even if its run found no broker to close with."""

from pathlib import Path

import msgspec

from attest.broker.admin import Admin
from attest.broker.runs.closing import Request
from attest.errors import BadInput, Refused
from enclave.events.kept_statement import KeptStatement, file_name

_UNCLOSED = ("not-closed", "never-closed")  # the broker's codes for a run with no receipt


async def receipt_for(admin: Admin, job: str, output: Path) -> bytes:
    """The job's receipt. A statement that its host kept beside `output` closes the run first."""
    try:
        return await admin.receipt(job)
    except Refused as refusal:
        beside = (output if output.is_dir() else output.parent) / file_name(job)
        if refusal.code not in _UNCLOSED or not beside.is_file():
            raise
    kept = KeptStatement.load(beside)
    if kept.lease != (await admin.job(job)).lease:
        raise Refused("bad-closing", f"{beside} is the closing statement of another run.")
    await hand_in(admin, kept)
    return await admin.receipt(job)


async def hand_in(admin: Admin, kept: KeptStatement) -> None:
    """Close a run late, as its owner."""
    try:
        request = msgspec.convert(kept.request, Request)
    except msgspec.ValidationError as error:
        raise BadInput(f"The kept statement is damaged: {error!s:.200}.") from None
    await admin.close_late(request)
