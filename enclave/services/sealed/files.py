"""How sealed files are named and found in a folder of the host."""

import os
import shutil
from pathlib import Path
from urllib.parse import quote

from enclave.contract.sealed import SUFFIX

STATE_SUFFIX = ".state"  # of a folder of checkpoints
STATEMENT_FILE = "committed.jwt"  # in that folder: the broker's last word on them
MAX_RESERVE_BYTES = 2**30


def reserve_of(folder: Path) -> int:
    """The bytes that a run leaves free on the host. On a small disk, a tenth of its room."""
    return min(MAX_RESERVE_BYTES, shutil.disk_usage(folder).free // 10)


def state_folder_name(state: str) -> str:
    """The folder of a state's checkpoints, beside the outputs."""
    return quote(state, safe="") + STATE_SUFFIX


def output_name(job: str, path: str) -> str:
    """The file for a job's sealed folder. It names the job, so that runs can share a folder."""
    return f"{quote(job, safe='')}.{quote(path[1:], safe='')[-150:]}{SUFFIX}"


def sealed_files(source: Path) -> list[Path]:
    """`source` if it is a file, or else the sealed files in it, newest first."""
    if not source.is_dir():
        return [source] if source.is_file() else []
    with os.scandir(source) as entries:
        # No links: an agent may once have had this folder to write to.
        found = [e for e in entries if e.name.endswith(SUFFIX) and e.is_file(follow_symlinks=False)]
    return [Path(e) for e in sorted(found, key=lambda e: e.stat().st_mtime_ns, reverse=True)]


def outputs_of(job: str, folder: Path) -> list[Path]:
    """The sealed files in `folder` that are named as this job's."""
    return [file for file in sealed_files(folder) if file.name.startswith(f"{job}.")]
