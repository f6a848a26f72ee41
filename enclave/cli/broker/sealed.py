"""The options of `job create` for sealed folders."""

import argparse
import asyncio
import posixpath
from pathlib import Path
from typing import Any

from attest.broker.admin import Admin
from attest.errors import BadInput
from enclave.cli.output import say


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sealed folders, by their paths in the manifest").add_argument
    add("--input", action="append", metavar="PATH=FILE", help="what the folder holds at the start")
    add("--output", action="append", metavar="PATH", help="a folder to seal for you at the end")
    add("--from-job", action="append", metavar="ID", help="an input is this job's output")
    add("--key", type=Path, metavar="FILE", help="your age key, as for `enclave seal`")


async def sealed_terms(arguments: argparse.Namespace, admin: Admin) -> dict[str, Any]:
    if not (arguments.input or arguments.output or arguments.from_job):
        return {}
    from enclave.cli.seal import owner_key
    from enclave.sealed.opening import Origin
    from enclave.sealed.orders import Candidate

    key = owner_key(arguments.key, create=not arguments.input)
    earlier = {job.strip().lower() for job in arguments.from_job or ()}
    inputs, unused = {}, set(earlier)
    for path, file in _inputs(arguments.input or []).items():
        candidate, origin = await asyncio.to_thread(Candidate, file, key), None
        if (job := candidate.claimed_job) in earlier:
            origin = Origin.of(job, await admin.receipt(job), await admin.identify())
            unused.discard(job)
        inputs[path] = candidate.accept(origin)
        if origin:
            signed = origin.receipt.asserted
            ending = f"{signed.ending} with status {signed.exit_status}"
            say(f"enclave: {path} starts as {candidate.claimed_path} of job {job}, which {ending}.")
    if unused:
        raise BadInput(
            f"No --input is an output of job {min(unused)}.", "Check the file that the host sent."
        )
    outputs = {posixpath.normpath(path): [key.recipient] for path in arguments.output or ()}
    return {"inputs": inputs, "outputs": outputs}


def _inputs(texts: list[str]) -> dict[str, Path]:
    inputs: dict[str, Path] = {}
    for text in texts:
        path, _, file = text.partition("=")
        if not file or posixpath.normpath(path) in inputs:
            raise BadInput("--input takes PATH=FILE, once for each.", "Write /data=data.age.")
        inputs[posixpath.normpath(path)] = Path(file).expanduser()
    return inputs
