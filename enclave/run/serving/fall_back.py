"""A copy of the last build that served, for a runner whose own build fails to start."""

import filecmp
import shutil
from pathlib import Path

from attest.base.files import replacing
from enclave.bundle.stage import StagedBundle, stage

START_SECONDS = 300.0  # from its lease, after which a build that does not listen has failed


def keep(served: StagedBundle, copy: Path) -> None:
    """Make `copy` this build's bundle, unless its file has been changed since it was launched."""
    with stage(served.source) as now:
        if now.digest != served.digest:
            return
    if not (copy.exists() and filecmp.cmp(served.source, copy, shallow=False)):
        with open(served.source, "rb") as source, replacing(copy, 0o640) as file:
            shutil.copyfileobj(source, file)
