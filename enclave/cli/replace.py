"""`enclave replace`"""

import argparse
from pathlib import Path

from attest.base.documents import parse_duration
from attest.errors import BadInput
from enclave.bundle.stage import stage
from enclave.cli.ps import conclude
from enclave.control.channel import MAX_START_SECONDS
from enclave.control.client import list_runs, replace


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave replace`."""
    parser.epilog = (
        "It returns once the new build serves and the old one has closed. The exit code is 1 if "
        "that failed, and the message says which build serves."
    )
    add = parser.add_argument
    add("bundle", type=Path, metavar="BUNDLE", help="the new build")
    add("--run", metavar="ID", help="from `enclave ps` (default: that agent's only run)")
    add("--timeout", default="2m", metavar="TIME", help="to attest, and again to start (2m)")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Have the run's own runner roll the bundle out."""
    seconds = parse_duration(arguments.timeout, unit_optional=True)
    if not 0 < seconds <= MAX_START_SECONDS:
        raise BadInput("--timeout is up to an hour.")
    old = _only_run(arguments.bundle) if arguments.run is None else arguments.run
    answer = replace(old, arguments.bundle, seconds)
    new = answer.runs[0]
    text = f"Run {new['id']} now serves {new['agent']}, with measurement {new['measurement']}."
    return conclude(arguments, answer, text, ok=True)


def _only_run(bundle: Path) -> str:
    with stage(bundle) as staged:
        agent = staged.config.agent.name
    listed = list_runs()
    ids = [each["id"] for each in listed.runs if each["agent"] == agent]
    if len(ids) > 1:
        raise BadInput(f"{agent} has the runs {', '.join(ids)}.", "Name one with --run.")
    if not ids:
        remedy = "`enclave ps` lists the runs of this user and this ENCLAVE_HOME."
        raise BadInput(f"{agent} has no live run.", "\n".join(listed.silent) or remedy)
    return ids[0]
