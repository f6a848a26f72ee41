"""audit: verify the log, show its end and the runs that never closed, and export it."""

import json
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

from attest.base.files import read_text, replacing, write_whole
from attest.broker.admin import Admin
from attest.broker.admin.auditor import AuditTrail, to_ocsf
from attest.broker.admin.unclosed import OpenRuns, UnclosedRun
from attest.broker.store.audit import Entry
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, report, when
from enclave.cli.output import table
from enclave.cli.subcommands import command, file_option, option

MAX_HEAD_BYTES = 4096
MAX_TAIL = 100_000
MAX_UNCLOSED_SHOWN = 20


@command("audit", "verify the audit log, and list runs that never closed")
@option("--tail", "N", "show the last N records (default: 10)", type=int, default=10)
@file_option("--ocsf", "export as OCSF JSON lines")
@option("--after", "N", "export from record N+1", type=int, default=0)
@file_option("--head", "require it to extend this head")
@file_option("--save-head", "keep the head, for --head")
async def _audit(arguments: Arguments, admin: Admin) -> None:
    if not 0 <= arguments.tail <= MAX_TAIL:
        raise BadInput(f"--tail takes 0 to {MAX_TAIL:,}.", "For more, use --ocsf.")
    earlier = read_text(arguments.head, MAX_HEAD_BYTES, "the head") if arguments.head else None
    tail: deque[Entry] = deque(maxlen=arguments.tail)
    runs = OpenRuns()
    trail = await AuditTrail.open(admin)
    with ExitStack() as stack:  # the export appears only if the whole chain holds
        export = arguments.ocsf and stack.enter_context(replacing(arguments.ocsf, 0o600))
        async for entry in trail.entries(earlier):
            tail.append(entry)
            with suppress(LookupError, TypeError, ValueError):  # altered, which the head shows
                runs.see(entry)
            if export and entry.number > arguments.after:
                export.write(json.dumps(to_ocsf(entry, trail.identity)).encode() + b"\n")
    unclosed = await runs.never_closed(admin)
    if arguments.save_head:
        write_whole(arguments.save_head, f"{trail.statement}\n".encode())
    records = [{"number": entry.number, **entry.fields} for entry in tail]
    listing = table(["record", "time", "actor", "action", "outcome"], map(_row, records), "")
    verdict = f"Verified {trail.head.number} records, up to the signed head {trail.head.hash}."
    fields = {"count": trail.head.number, "head": trail.head.hash, "records": records}
    text = "\n".join(filter(None, [listing, _unclosed_text(unclosed), verdict]))
    report(arguments, text, **fields, never_closed=unclosed)


def _row(record: dict[str, Any]) -> tuple[object, ...]:
    outcome = "ok"
    if (refusal := record.get("refusal")) is not None:
        why = f"{refusal['cause']} {record['details'].get('remedy', '')}"
        outcome = " ".join(f"refused: {refusal['code']}: {why}".split())  # one line
    return record["number"], when(record["time"]), record["actor"], record["action"], outcome


def _unclosed_text(runs: list[UnclosedRun]) -> str:
    if not runs:
        return ""
    shown = runs[-MAX_UNCLOSED_SHOWN:]
    rows = [(when(run.started), run.agent, run.why, run.lease, run.job) for run in shown]
    more = " These are the latest; --json lists all." if len(runs) > len(shown) else ""
    listing = table(["started", "agent", "why", "lease", "job"], rows, "")
    return f"\n{len(runs):,} run(s) never closed, and have no receipt.{more}\n{listing}\n"
