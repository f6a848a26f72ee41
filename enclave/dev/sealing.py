"""With --dev, the runner does the owner's part for sealed folders. It can read them all."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from attest.base.files import read_limited, replacing
from attest.broker.runs.jobs import SealedInput
from attest.errors import BadInput
from attest.receipts import MAX_RECEIPT_BYTES
from enclave.base.home import make_private
from enclave.base.leftovers import temporary_folder
from enclave.config import BundleConfig
from enclave.dev.home import DevelopmentHome
from enclave.owner.keys import OwnerKey, create_key_file, default_key_file
from enclave.owner.opening import Origin
from enclave.owner.orders import Candidate
from enclave.owner.sealing import seal
from enclave.services.sealed.files import sealed_files
from enclave.services.sealed.last_run import require_last_run_left_output
from enclave.services.sealed.transfer import Porter


@asynccontextmanager
async def sealed_terms(
    home: Path, config: BundleConfig, porter: Porter, given: Mapping[str, Path]
) -> AsyncIterator[dict[str, object]]:
    """Yield a job's `inputs` and `outputs`. `given` adds inputs, or replaces the mounted ones."""
    create_key_file(default_key_file(home))
    key = OwnerKey.load(default_key_file(home))
    outputs = {each.path: [key.recipient] for each in config.sealed if each.mode == "write"}
    mounted = {path: place for path, place in porter.sources.items() if path not in outputs}
    inputs = {}
    with temporary_folder("enclave-") as scratch:
        for number, (path, source) in enumerate({**mounted, **given}.items()):
            spare = scratch / f"{number}.age"
            porter.sources[path], inputs[path] = await asyncio.to_thread(
                _input, home, key, Path(source), spare
            )
        yield {"inputs": inputs, "outputs": outputs}


def _input(home: Path, key: OwnerKey, source: Path, spare: Path) -> tuple[Path, SealedInput]:
    """A sealed file, the newest in a folder of nothing else, or else a folder to seal now."""
    files = sealed_files(source)
    if not files or (source.is_dir() and len(files) < len(list(source.glob("[!.]*")))):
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


def keep_receipt(home: Path, job: str, receipt: bytes) -> None:
    with replacing(make_private(_receipts(home)) / job, 0o600) as file:
        file.write(receipt)


def origin_of(home: Path, job: str) -> Origin:
    if not (re.fullmatch("[0-9a-f]{32}", job) and (_receipts(home) / job).exists()):
        raise BadInput(
            "This is not the output of a run that closed here with --dev.",
            "For a run with --broker, give its job and leave out --dev.",
        )
    receipt = read_limited(_receipts(home) / job, MAX_RECEIPT_BYTES, "the receipt")
    return Origin.of(job, receipt, DevelopmentHome(home).identity())


def _receipts(home: Path) -> Path:
    return home / "dev" / "receipts"
