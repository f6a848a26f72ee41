"""`enclave withdraw`"""

import argparse

from enclave.cli.ps import conclude
from enclave.control.client import withdraw


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave withdraw`."""
    parser.epilog = "The run goes on. Nothing gives the rule back."
    parser.add_argument("id", metavar="ID", help="from `enclave ps`; its start will do")
    parser.add_argument(
        "rule", metavar="HOST[:PORT]", help="as `enclave ps` shows it; with no port, all of them"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Withdraw the rule, and print what the run may still reach."""
    answer = withdraw(arguments.id, arguments.rule)
    text = (
        f"Withdrew {arguments.rule} from {answer.runs[0]['id']}. "
        f"Connections closed: {answer.closed}. "
        f"Still allowed: {' '.join(answer.runs[0]['network']) or 'nothing'}."
    )
    return conclude(arguments, answer, text, ok=True)
