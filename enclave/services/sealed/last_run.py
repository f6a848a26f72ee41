"""Which `--dev` run last used a folder of outputs, so that no older output passes for new."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from attest.base.files import write_whole
from attest.errors import BadInput
from enclave.base.home import make_private
from enclave.services.sealed.files import outputs_of


def note_last_run(home: Path, folder: Path, job: str) -> None:
    """Record that `job` uses the folder. Call it before the job's agent starts."""
    record = _record(home, folder)
    make_private(record.parent)
    write_whole(record, job.encode(), 0o600)


def last_run(home: Path, folder: Path) -> str | None:
    """The job that last used the folder, if any has."""
    with suppress(FileNotFoundError):
        return _record(home, folder).read_text()
    return None


def require_last_run_left_output(home: Path, folder: Path) -> None:
    """Refuse a folder whose newest output is not that of the last run to use it."""
    if (job := last_run(home, folder)) is not None and not outputs_of(job, folder):
        raise BadInput(
            f"The last run with --dev left no output in {folder}.",
            "See why it ended. To use an earlier run's output, name its file.",
        )


def _record(home: Path, folder: Path) -> Path:
    return home / "dev" / "last-runs" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
