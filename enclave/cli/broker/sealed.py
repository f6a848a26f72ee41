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
    """Add the options for sealed inputs and outputs."""
    add = parser.add_argument_group("sealed folders, by their paths in the manifest").add_argument
    add("--input", action="append", metavar="PATH=FILE", help="what the folder holds at the start")
    add("--output", action="append", metavar="PATH", help="a folder to seal for you at the end")
    about = "the input for PATH is that job's output: its only one, or the one at OUTPUT or PATH"
    add("--from-job", action="append", metavar="[PATH=]ID[:OUTPUT]", help=about)
    add("--allow-failed", action="store_true", help="take the output of a job that failed")
    add("--key", type=Path, metavar="FILE", help="your age key, as for `enclave seal`")


async def sealed_terms(arguments: argparse.Namespace, admin: Admin) -> dict[str, Any]:
    """The `inputs` and `outputs` of a new job, once each input's origin has been checked."""
    if not (arguments.input or arguments.output or arguments.from_job):
        return {}
    from enclave.cli.seal import owner_key
    from enclave.owner.opening import Origin
    from enclave.owner.orders import Candidate
    from enclave.owner.receipts import receipt_for

    key = owner_key(arguments.key, create=not arguments.input)
    files = _inputs(arguments.input or [])
    given = {path: await asyncio.to_thread(Candidate, file, key) for path, file in files.items()}
    sources = _sources(arguments.from_job or [], {p: each.claimed_job for p, each in given.items()})
    inputs = {}
    for path, candidate in given.items():
        if path not in sources:
            inputs[path] = candidate.accept(None)
            continue
        job, output = sources[path]
        origin = Origin.of(job, await receipt_for(admin, job, files[path]), await admin.identify())
        signed = origin.receipt.asserted
        if not output and len(signed.outputs) > 1 and path not in signed.outputs:
            remedy = f"Write --from-job {path}={job}:{min(signed.outputs)}."
            raise BadInput(f"Job {job} has several outputs.", remedy)
        origin = origin.at(output or (path if path in signed.outputs else None))
        inputs[path] = candidate.accept(origin)
        ending = f"{signed.ending} with status {signed.exit_status}"
        if not arguments.allow_failed:
            remedy = "Look at it with `enclave unseal`. To go on from it, add --allow-failed."
            await asyncio.to_thread(candidate.require_finished, origin, remedy)
        say(f"enclave: {path} starts as {origin.path} of job {job}, which {ending}.")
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


def _sources(texts: list[str], claimed: dict[str, str]) -> dict[str, tuple[str, str]]:
    """The job and output that each input comes from. The host never chooses the pairing."""
    sources = {}
    for text in texts:
        path, _, source = text.partition("=") if text.startswith("/") else ("", "", text)
        job, _, output = source.strip().partition(":")
        job = job.lower()
        paths = [posixpath.normpath(path)] if path else [p for p in claimed if claimed[p] == job]
        if len(paths) > 1 or (len(texts) > 1 and not path):
            raise BadInput(
                "Several inputs come from runs, and the host could have swapped their files.",
                "Give --from-job PATH=ID for each.",
            )
        if not paths:
            remedy = "Check the file that the host sent."
            raise BadInput(f"No --input is an output of job {job}.", remedy)
        if paths[0] not in claimed or paths[0] in sources or not job:
            raise BadInput(
                f"--from-job {text} has no --input of its own, or no job.",
                "Write --input /out=FILE --from-job /out=ID.",
            )
        sources[paths[0]] = job, output
    return sources
