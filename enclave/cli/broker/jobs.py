"""job create, list, show and cancel; and receipt."""

import time
from pathlib import Path
from typing import Any

from attest.base.documents import SIZE
from attest.base.files import write_whole
from attest.broker.admin import Admin
from attest.broker.admin.base import checked
from attest.broker.admin.jobs import DEFAULT_LIFETIME, JobStatus
from attest.errors import BadInput
from attest.policy import parse_policy
from attest.policy.keys import moment
from enclave.cli.broker import sealed
from enclave.cli.broker.common import Arguments, Commands, duration, report, when
from enclave.cli.output import say, show, table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    job = commands.group("job", "order single runs")
    parser = job.add("create", "order one run, and print its id for the host", _create)
    parser.epilog = "Words after `--` go to the agent, and never through the host."
    parser.add_argument("agent", metavar="AGENT", help="the name in its manifest")
    parser.add_argument(
        "--measurement", metavar="HEX", help="its code (default: the only one allowed)"
    )
    parser.add_argument("--max-requests", type=int, metavar="N", help="per relayed secret")
    parser.add_argument("--max-bytes", metavar="SIZE", help="per relayed secret, such as 100MiB")
    parser.add_argument("--expires", metavar="WHEN", help="begin by this date, or within (1d)")
    sealed.add_options(parser)
    parser = job.add("list", "show the latest jobs", _list)
    parser.add_argument("--last", type=int, default=100, metavar="N", help="how many (100)")
    parser = job.add(
        "show", "show a job's terms and what became of it, never arguments or keys", _show
    )
    parser.add_argument("job", metavar="ID")
    parser = job.add("cancel", "withdraw a job that has not begun", _cancel)
    parser.add_argument("job", metavar="ID")

    parser = commands.add("receipt", "fetch the receipt of a run that has closed", _receipt)
    parser.add_argument("id", metavar="ID", help="its job's, or its lease's")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="(default: stdout)")


async def _create(arguments: Arguments, admin: Admin) -> None:
    terms = _terms(arguments)
    terms |= await sealed.sealed_terms(arguments, admin)
    job = await admin.create_job(arguments.agent, **terms)
    grants = parse_policy(await admin.policy()).grants
    own = [
        grant
        for grant in grants
        if grant.agent == job.agent and job.measurement in (grant.measurements or [job.measurement])
    ]
    if not own:
        say(f"enclave: no grant is for that {job.agent} yet: run `enclave broker allow BUNDLE`.")
    elif {job.max_requests, job.max_bytes} != {None} and not any(grant.relay for grant in own):
        say(f"enclave: warning: {job.agent} has no relayed secret, so the budget limits nothing.")
    report(arguments, job.id, id=job.id, job=job)


def _terms(arguments: Arguments) -> dict[str, Any]:
    size = arguments.max_bytes
    return {
        "measurement": arguments.measurement,
        "args": arguments.agent_args,
        "max_requests": arguments.max_requests,
        "max_bytes": None if size is None else checked(SIZE, size, "--max-bytes"),
        "lifetime": DEFAULT_LIFETIME if arguments.expires is None else _until(arguments.expires),
    }


def _until(typed: str) -> float:
    try:
        return duration(typed)
    except BadInput:
        try:
            return moment(typed).timestamp() - time.time()
        except BadInput:
            raise BadInput(
                "--expires takes a date, or a time from now.", "Write 2031-01-31, or 2h."
            ) from None


async def _list(arguments: Arguments, admin: Admin) -> None:
    jobs = await admin.jobs(arguments.last)
    rows = [(job.id, job.agent, _state(job), when(job.created)) for job in jobs]
    report(arguments, table(["job", "agent", "state", "created"], rows, "No jobs."), jobs=jobs)


async def _show(arguments: Arguments, admin: Admin) -> None:
    job = await admin.job(arguments.job)
    limits = ((job.max_requests, "requests"), (job.max_bytes, "bytes"))
    rows = [
        ("job", job.id),
        ("state", _state(job)),
        *(("failure", failure) for failure in job.failures),
        ("agent", job.agent),
        ("measurement", job.measurement),
        ("arguments", f"{job.argument_count:,}, never shown" if job.argument_count else ""),
        *(("input", f"{path} sha256:{digest}") for path, digest in job.inputs.items()),
        *(("output", f"{path} to {', '.join(to)}") for path, to in job.outputs.items()),
        ("budget", ", ".join(f"{most:,} {unit}" for most, unit in limits if most is not None)),
        ("created", when(job.created)),
        ("began", when(job.began)) if job.began else ("expires", when(job.expires)),
        ("lease", job.lease or ""),
    ]
    lines = [f"{name:<12} {value}".replace("\n", "\\n") for name, value in rows if value]
    report(arguments, "\n".join(lines), job=job)


def _state(job: JobStatus) -> str:
    if job.state != "closed":
        return job.state
    closed = "closed late" if job.closed_late else "closed"
    return f"{closed}, exit status {job.exit_status}{', incomplete' if job.failures else ''}"


async def _cancel(arguments: Arguments, admin: Admin) -> None:
    await admin.cancel_job(arguments.job)
    report(arguments, "Cancelled the job.")


async def _receipt(arguments: Arguments, admin: Admin) -> None:
    receipt = await admin.receipt(arguments.id)
    if arguments.output is None:
        show(receipt.decode().rstrip())  # one JSON object, with or without --json
    else:
        write_whole(arguments.output, receipt)
        report(arguments, f"Wrote {arguments.output}.", path=str(arguments.output))
