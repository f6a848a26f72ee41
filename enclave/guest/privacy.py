"""Sets up what the host may not read: sealed folders, and the console."""

import os
import sys
from functools import partial
from typing import Any

from enclave.guest import closing
from enclave.guest.failures import Refusal

# Each module below is imported only by a guest that needs it.


def protect(config: dict[str, Any], job: dict[str, Any] | None) -> list[str]:
    """Return the sealed outputs. Call it before `Closing`, whose exit handler must run first."""
    mode, outputs = config["agent"]["console"], []
    if any(folder["sealed"] for folder in config["files"]):
        outputs = _open_sealed(config, job, mode)
    elif job and (job["inputs"] or job["outputs"]):
        cause = "The job has sealed folders, and this bundle has none."
        raise Refusal("job-mismatch", cause, "Run the bundle that the job was made for.")
    if mode == "plain" and config["secrets"]:
        from enclave.guest import console

        console.mask()
    return outputs


def _open_sealed(config: dict[str, Any], job: dict[str, Any] | None, mode: str) -> list[str]:
    from enclave.guest.sealed.folders import SealedFolders

    folders, kept = SealedFolders(config, job), None
    folders.open_inputs()
    if mode == "sealed":
        from enclave.guest import console

        kept = console.keep()
        if sys.modules["_enclave_importer"].UNDER_GRAMINE:
            os.chmod("/dev/tty", 0)  # there it is the host's stdout
    elif mode == "plain":
        from enclave.guest.sealed.tracebacks import withhold_messages

        withhold_messages([each["path"] for each in config["files"] if each["sealed"]])
    closing.at_end(folders.opened)
    for path in folders.outputs:  # a hook each, so that one that fails costs no other
        closing.at_end(partial(folders.seal, path, kept if path == folders.outputs[0] else None))
    return folders.outputs
