"""With --dev, the runner does the owner's part for sealed folders. It can read them all."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from attest.base.files import read_limited, write_whole
from attest.broker.runs.jobs import SealedInput
from attest.errors import BadInput, Problem
from attest.receipts import MAX_RECEIPT_BYTES
from enclave.base.home import make_private
from enclave.base.leftovers import temporary_folder
from enclave.dev.home import DevelopmentHome
from enclave.events.report import Ending, Result
from enclave.owner.keys import OwnerKey, create_key_file, default_key_file
from enclave.owner.opening import Origin
from enclave.owner.orders import Candidate
from enclave.owner.sealing import seal
from enclave.services import Run
from enclave.services.sealed.files import STATE_SUFFIX, sealed_files
from enclave.services.sealed.last_run import note_last_run, require_last_run_left_output
from enclave.services.sealed.transfer import SealedTransfer

_RECEIPTS = "dev/receipts"  # under ENCLAVE_HOME


@asynccontextmanager
async def sealed_terms(run: Run, given: Mapping[str, Path]) -> AsyncIterator[dict[str, object]]:
    """Yield the job's `inputs` and `outputs`. `given` adds inputs, or replaces mounted ones."""
    home, transfer = run.plan.site.home, run.service(SealedTransfer)
    create_key_file(default_key_file(home))
    key, sources = OwnerKey.load(default_key_file(home)), transfer.sources
    outputs = {path: [key.recipient] for path in transfer.outputs}
    mounted = {path: place for path, place in sources.items() if path not in outputs}
    inputs = {}
    with temporary_folder("enclave-") as scratch:
        for number, (path, source) in enumerate({**mounted, **given}.items()):
            sources[path], inputs[path] = await asyncio.to_thread(
                _input, home, key, Path(source), scratch / f"{number}.age"
            )
        yield {"inputs": inputs, "outputs": outputs}


async def serve_sealed(run: Run, serve: Callable[[str], Awaitable[Result]], job: str) -> Result:
    """Serve the job, and keep its receipt for `enclave unseal --dev`."""
    home, folders = run.plan.site.home, run.service(SealedTransfer).output_folders
    for folder in folders:
        note_last_run(home, folder, job)
    result = await serve(job)
    if result.receipt and folders:
        try:
            write_whole(make_private(home / _RECEIPTS) / job, result.receipt, 0o600)
        except Problem as problem:
            remedy = "`enclave unseal --dev --unverified` opens its output."
            loss = Ending("incomplete", "no-receipt", problem.cause, remedy)
            return replace(result, report=result.report.with_loss(loss))
    return result


def _input(home: Path, key: OwnerKey, source: Path, spare: Path) -> tuple[Path, SealedInput]:
    """A sealed file, the newest in a folder of nothing else, or else a folder to seal now."""
    files = sealed_files(source)
    states = {*source.glob("[0-9a-f]" * 32 + STATE_SUFFIX)}
    others = {*source.glob("[!.]*")} - {*files, *states}
    if states and not others:  # so that the files of checkpoints are never sealed as plain ones
        require_last_run_left_output(home, source)
    if others or not files:
        seal(source, spare, key)
        files = [spare]
    candidate = Candidate(files[0], key)
    origin = origin_of(home, candidate.claimed_job) if candidate.claimed_job else None
    accepted = candidate.accept(origin)
    if origin:
        if source.is_dir():
            require_last_run_left_output(home, source)
        remedy = "To go on from it, open it with `enclave unseal --dev` and give that folder."
        candidate.require_finished(origin, remedy)
    return files[0], accepted


def origin_of(home: Path, job: str) -> Origin:
    """The verified receipt of a job that closed here with --dev."""
    if not (re.fullmatch("[0-9a-f]{32}", job) and (home / _RECEIPTS / job).exists()):
        raise BadInput(
            "This is not the output of a run that closed here with --dev.",
            "For a run with --broker, give its job and leave out --dev.",
        )
    receipt = read_limited(home / _RECEIPTS / job, MAX_RECEIPT_BYTES, "the receipt")
    return Origin.of(job, receipt, DevelopmentHome(home).identity())
