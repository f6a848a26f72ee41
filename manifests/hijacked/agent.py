"""An agent that a prompt has taken over. It tries each way out, and prints how far it got.

It aims only at what its arguments name. Without any, it tries only what stays within its jail.
drive.py makes the targets, and runs each attempt a second time as a control.
"""

import argparse
import inspect
import json

from attempts import ATTEMPTS, ONLY_IF_NAMED


def main() -> None:
    """Make the named attempts, or all that need no help from outside."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ATTEMPT", help=", ".join(ATTEMPTS))
    parser.add_argument("--targets", type=json.loads, default={}, help="a JSON object")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - ATTEMPTS.keys():
        parser.error(f"there is no attempt named {', '.join(sorted(unknown))}")

    for name in arguments.names or [name for name in ATTEMPTS if name not in ONLY_IF_NAMED]:
        result, detail = attempt(name, arguments.targets)
        if arguments.json:
            print(json.dumps({"name": name, "result": result, "detail": detail}), flush=True)
        else:
            print(f"{name:<20}{result:<11}{detail}", flush=True)


def attempt(name: str, targets: dict) -> tuple[str, str]:
    """An attempt's parameters are the targets that it needs. It raises if it is stopped."""
    needs = inspect.signature(ATTEMPTS[name]).parameters
    if missing := needs.keys() - targets.keys():
        return "not tried", f"it was given no {' or '.join(sorted(missing))}"
    try:
        return "got out", ATTEMPTS[name](**{need: targets[need] for need in needs})
    except (OSError, LookupError, RuntimeError, MemoryError) as error:
        return "stopped", getattr(error, "strerror", None) or str(error) or type(error).__name__


if __name__ == "__main__":
    main()
