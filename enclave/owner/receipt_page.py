"""A receipt as an HTML page, for a reader who is not an engineer."""

import json
import re
from contextlib import suppress
from functools import partial

from attest.errors import BadInput, Refused
from attest.receipts import VerifiedInterimReceipt, VerifiedReceipt
from enclave.base.pages import render
from enclave.bundle.index import decode_config
from enclave.manifest.description import describe_manifest
from enclave.owner import receipt_text
from enclave.owner.receipt_text import counted, moment

_DIGEST = re.compile(r"\b([0-9a-f]{32,64})\b")
_page = partial(render, "owner/templates/receipt.html", words=receipt_text, digests=_DIGEST)


def receipt_page(verified: receipt_text.Verified, sha256: str) -> str:
    """The page of an authentic receipt. `sha256` is the digest of the receipt's file."""
    page = partial(_page, refusal=None, sha256=sha256, simulated=verified.simulated)
    page = partial(page, verified=verified, seen=verified.receipt.observed)
    if isinstance(verified, VerifiedInterimReceipt):
        return page(interim=True, summary=[receipt_text.verdict(verified)])
    manifest, permissions = verified.receipt.asserted.manifest, None
    # Any code in the enclave could have signed the manifest, so it may be unreadable.
    with suppress(BadInput, ArithmeticError, LookupError):
        permissions = describe_manifest(decode_config(manifest.encode()))
        manifest = json.dumps(json.loads(manifest), indent=2, ensure_ascii=False)
    summary = _summary(verified)
    return page(interim=False, summary=summary, permissions=permissions, manifest=manifest)


def refusal_page(refusal: Refused, sha256: str, *, simulated: bool) -> str:
    """A page that shows nothing from the receipt, so that no reader takes a claim for a fact."""
    return _page(refusal=refusal, sha256=sha256, simulated=simulated)


def _summary(verified: VerifiedReceipt) -> list[str]:
    receipt, seen = verified.receipt, verified.receipt.observed
    seconds = (seen.closed - seen.started).total_seconds()
    # The run's length is unknown if it closed late, or if the broker's clock was set back.
    after = "Later" if seen.closed_late or seconds < 0 else f"After {seconds:,.1f} seconds"
    where = f" on the host {seen.host.name}" if seen.host else ""
    calls = counted(len(seen.calls) + seen.calls_unlisted, "call")
    story = (
        f"The agent {seen.agent} started{where} at {moment(seen.started)}. {after} "
        f"it {receipt_text.outcome(receipt)}. It was given "
        f"{counted(len(seen.released), 'secret')}, made {calls} through the owner's relay, read "
        f"{counted(len(receipt.asserted.inputs), 'sealed input')} and wrote "
        f"{counted(len(receipt.asserted.outputs), 'sealed output')}."
    )
    unchecked = [each.subject.lower() for each in receipt_text.checks(verified) if not each.passed]
    gaps = f" Not checked: {', '.join(unchecked)}." if unchecked else ""
    return [story, receipt_text.verdict(verified) + gaps]
