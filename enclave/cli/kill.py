"""`enclave kill`"""

import argparse

from enclave.cli.ps import conclude
from enclave.control.client import kill, kill_all


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave kill`."""
    parser.epilog = "It returns once every process is gone. The run's outcome is `killed`, 137."
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?", metavar="ID", help="from `enclave ps`; its start will do")
    which.add_argument("--all", action="store_true", help="every run that `enclave ps` shows")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Kill one run or all, and name those that were killed."""
    answer = kill_all() if arguments.all else kill(arguments.id)
    text = "\n".join(f"Killed {each['id']} ({each['agent']})." for each in answer.runs)
    ok = not (arguments.all and answer.silent)
    return conclude(arguments, answer, text or "No run was killed.", ok)
