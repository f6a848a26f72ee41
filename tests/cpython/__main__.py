"""Compares CPython's own tests inside a bundle with a native run: `python -m tests.cpython`."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

from tests.cpython.harness import CACHE, PATIENCE_SECONDS, compare, last_line
from tests.cpython.modules import MODULES


async def main(backend, modules, failed, verbose, **options):
    kept = CACHE / backend
    kept.mkdir(parents=True, exist_ok=True)
    modules = modules or MODULES
    if failed:
        earlier = _kept_results(kept, modules)
        names = [test for test, (state, _) in earlier.items() if state != "passed"]
        options["only"] = f"^(?=.*{options['only']})({'|'.join(names)})$"
    with tempfile.TemporaryDirectory() as folder:
        async for module, results in compare(backend, modules, Path(folder), **options):
            merged = _kept_results(kept, [module]) | results
            (kept / f"{module}.json").write_text(json.dumps(merged, indent=1))
            rest = {test: outcome for test, outcome in results.items() if outcome[0] != "passed"}
            print(f"{module}: {len(results) - len(rest)} of {len(results)}", flush=True)
            for test, (state, detail) in rest.items():
                print(f"  {test} {state}: {detail if verbose else last_line(detail)}", flush=True)
    states = [state for state, _ in _kept_results(kept, MODULES).values()]
    print(f"With earlier runs' results in {kept}: {states.count('passed')} of {len(states)}")


def _kept_results(kept, modules):
    files = filter(Path.exists, (kept / f"{module}.json" for module in modules))
    return {test: end for file in files for test, end in json.loads(file.read_text()).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as test_os; by default, all")
    parser.add_argument("--backend", default="sim")
    parser.add_argument("--only", default="", help="a regular expression for the tests' ids")
    parser.add_argument("--failed", action="store_true", help="only what did not pass last time")
    parser.add_argument("--jobs", type=int, default=3, help="modules at once")
    parser.add_argument("--patience", type=int, default=PATIENCE_SECONDS, help="seconds a test")
    parser.add_argument("-v", "--verbose", action="store_true", help="show whole tracebacks")
    asyncio.run(main(**vars(parser.parse_args())))
