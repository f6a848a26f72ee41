"""A receipt's page, for a reader who is no engineer."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from attest.errors import BadInput, Refused
from attest.receipts import Observed, RelayedCall, VerifiedReceipt
from enclave.base.pages import document, escape
from enclave.bundle.index import decode_config
from enclave.manifest.description import describe_manifest
from enclave.owner import receipt_text
from enclave.owner.receipt_text import counted, moment

__all__ = ["receipt_page", "refusal_page"]

_DIGEST = re.compile(r"\b[0-9a-f]{32,64}\b")
_OPEN_CALLS = 20  # more than these start folded

_STYLE = """
body { overflow-wrap: anywhere }
tr { border-top: 1px solid #dde2e8; break-inside: avoid }
th[scope=row] { width: 9rem; overflow-wrap: normal }
th[scope=col], .short { white-space: nowrap }
h2 { margin-bottom: .1rem; break-after: avoid }
ul { margin: .4rem 0; padding-left: 1.2rem }
pre { white-space: pre-wrap; font-size: 13px }
code { font-size: 12.5px }
.request { min-width: 16rem }
summary { cursor: pointer; color: #5b6675 }
.box { border: 1px solid; border-left-width: 6px; border-radius: 6px; padding: .6rem 1rem;
       margin: 1rem 0 }
.box p, .box li { color: #1c2430 }
.box > strong { font-size: 1.15rem }
.simulated { color: #7a4b00; background: #ffe9a8; border: 3px dashed }
.verified { color: #17663a; background: #eef8f1 }
.rehearsed { color: #46505e; background: #f3f5f7 }
.attention { color: #8a5a00; background: #fffaeb }
.refused { color: #b42318; background: #fef1f0 }
.passed { color: #17663a; font-weight: 600 }
.open { color: #8a5a00; font-weight: 600 }
@media (max-width: 600px) { th[scope=row] { width: 5rem } th, td { padding: .25rem .3rem } }
"""

_LIMITS = (
    "That the agent's answers are right, or that nothing it read misled it.",
    "What was in folders that were not sealed, or what the agent sent to hosts directly.",
    "Whether other runs took place. The broker's audit log lists them all.",
    "Weaknesses of the platform that came to light after the run.",
)
_TERMS = {
    "Enclave": "A part of a processor's memory that the machine's own operator cannot read.",
    "Bundle": "The agent's code, its libraries and its manifest of permissions, in one file.",
    "Measurement": "A fingerprint of the bundle. Any change to the bundle changes it.",
    "Platform": "The processor and its firmware. UpToDate is the vendor's best rating.",
    "TPM": "A security chip that identifies a machine and records how it started.",
    "Sealed": "Encrypted, so that only the owner and the enclave can read it.",
    "Job, lease": "The owner's order for one run, and the broker's permission for it to go on.",
}


def receipt_page(verified: VerifiedReceipt, sha256: str) -> str:
    seen = verified.receipt.observed
    observed, asserted, reported = map(_source, receipt_text.sources(verified))
    concerns = list(receipt_text.concerns(verified))
    body = [
        _summary(verified),
        _box("attention", "Needs attention", _list(concerns)) if concerns else "",
        _checks(receipt_text.checks(verified)),
        observed,
        _calls(seen),
        asserted,
        *_manifest(verified),
        reported,
        f"<h2>What a receipt cannot show</h2>{_list(_LIMITS)}",
        f"<h2>Terms</h2>{_facts({term: [meaning] for term, meaning in _TERMS.items()})}",
    ]
    return _page(f"Receipt for a run of {seen.agent}", body, sha256, verified.simulated)


def refusal_page(refusal: Refused, sha256: str, *, simulated: bool) -> str:
    """It shows nothing from the receipt, so that no reader takes a claim for a fact."""
    words = _paragraphs(refusal.cause, refusal.remedy, "Do not rely on this receipt.")
    return _page("Receipt refused", [_box("refused", "Not verified", words)], sha256, simulated)


def _page(title: str, body: Iterable[str], sha256: str, simulated: bool) -> str:
    banner = _box("simulated", "SIMULATED", _paragraphs(receipt_text.SIMULATED)) * simulated
    origin = _paragraphs(
        "Anyone can edit a page. The evidence is the receipt file, which the command "
        "“enclave verify receipt” checks with no network. This page was made from the file "
        f"whose SHA-256 is {sha256}."
    )
    parts = [banner, f"<h1>{escape(title)}</h1>", *body, "<h2>About this page</h2>", origin]
    return document("SIMULATED: " * simulated + title, _STYLE, parts)


def _summary(verified: VerifiedReceipt) -> str:
    receipt, seen = verified.receipt, verified.receipt.observed
    seconds = (seen.closed - seen.started).total_seconds()
    # A late close, or a step of the broker's date, hides how long the run took.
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
    gaps = f"Not checked: {', '.join(unchecked)}." * bool(unchecked)
    words = _paragraphs(story, f"{receipt_text.verdict(verified)} {gaps}")
    if receipt.asserted.failed:
        return _box("attention", "Authentic, but the run failed", words)
    if verified.simulated:
        return _box("rehearsed", "Verified as a simulation", words)
    return _box("verified", "Verified", words)


def _checks(checks: Iterable[receipt_text.Check]) -> str:
    marks = {True: ("passed", "Passed"), False: ("open", "Not checked")}
    rows = (
        '<tr><th scope="row">{}</th><td class="short {}">{}</td><td>{}</td></tr>'.format(
            _text(check.subject), *marks[check.passed], _text(check.detail)
        )
        for check in checks
    )
    return f"<h2>What was checked</h2><table>{''.join(rows)}</table>"


def _source(source: receipt_text.Source) -> str:
    return f"<h2>{source.title}</h2>{_paragraphs(source.worth)}{_facts(source.facts)}"


def _calls(seen: Observed) -> str:
    if not seen.calls:
        return ""
    heads = ("Time (UTC)", "Secret", "Request", "Result", "Bytes out / in")
    head = "".join(f'<th scope="col">{each}</th>' for each in heads)
    return (
        f"<details{' open' * (len(seen.calls) <= _OPEN_CALLS)}><summary>The relayed calls. The "
        "broker adds the secret to each call that it allows, so the agent never holds it.</summary>"
        f'<div class="scroll"><table><tr>{head}</tr>{"".join(map(_call, seen.calls))}</table></div>'
        "</details>"
    )


def _call(call: RelayedCall) -> str:
    request = f"{call.method or ''} {call.host}{call.path or ' (path withheld)'}"
    result = f"refused: {call.refusal}" if call.refusal else str(call.status or "no answer")
    cells = [
        ("short", moment(call.time).removesuffix(" UTC")),
        ("short", call.secret),
        ("request", request),
        ("short bad" if call.refusal else "short", result),
        ("short", f"{call.sent:,} / {call.received:,}"),
    ]
    return "<tr>" + "".join(f'<td class="{kind}">{_text(t)}</td>' for kind, t in cells) + "</tr>"


def _manifest(verified: VerifiedReceipt) -> Iterator[str]:
    text = verified.receipt.asserted.manifest
    yield "<h2>What the agent was allowed to do</h2>"
    yield _paragraphs(
        "Its manifest, as the enclave signed it and as the given bundle confirms."
        if verified.matched.manifest_sha256
        else "Its manifest, as the enclave signed it. Only the bundle could confirm it."
    )
    try:
        yield _facts(describe_manifest(decode_config(text.encode())))
        text = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    except (BadInput, ArithmeticError, LookupError):  # any code in the enclave could have signed it
        yield _paragraphs("This release cannot put it into words.")
    yield f"<details><summary>The whole manifest</summary><pre>{escape(text)}</pre></details>"


def _facts(facts: Mapping[str, Sequence[str]]) -> str:
    rows = (
        f'<tr><th scope="row">{_text(name)}</th><td>{"<br>".join(map(_text, values)) or "none"}'
        "</td></tr>"
        for name, values in facts.items()
    )
    return f"<table>{''.join(rows)}</table>"


def _box(kind: str, title: str, content: str) -> str:
    return f'<div class="box {kind}"><strong>{title}</strong>{content}</div>'


def _paragraphs(*texts: str) -> str:
    return "".join(f"<p>{_text(text)}</p>" for text in texts if text)


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"


def _text(text: str) -> str:
    return _DIGEST.sub(r"<code>\g<0></code>", escape(text.replace("\n", "\\n")))
