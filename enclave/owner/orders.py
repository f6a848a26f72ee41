"""From the owner's sealed files to the terms of a job."""

from pathlib import Path

from attest.broker.runs.jobs import SealedInput
from attest.errors import BadInput, Refused
from enclave.owner.keys import OwnerKey
from enclave.owner.opening import Origin, read_label, read_left_out, require_own


class Candidate:
    """A file that the owner wants as an input. Its key is given out once its sender is known."""

    def __init__(self, file: Path, key: OwnerKey) -> None:
        self._file, self._key = file, key
        self._label, self._digest = read_label(file, key)
        self.claimed_job = str(self._label.get("job", ""))  # unverified until `accept`

    def accept(self, origin: Origin | None) -> SealedInput:
        """Check that `origin`, or else the owner, made the file, and return its digest and key."""
        if origin:
            origin.require(self._file, self._digest)
        else:
            require_own(self._file, self._label, self._key, "--from-job ID")
        if self._label["key"].strip().upper() in self._key.identities:
            raise BadInput(f"{self._file} names the owner's own key as its key.", "Seal it again.")
        return SealedInput(self._digest, self._label["key"])

    def require_finished(self, origin: Origin, remedy: str) -> None:
        """Refuse an accepted output for which `unseal` would say that it may be unfinished."""
        signed = origin.receipt.asserted
        if signed.failed:
            why = f"it {signed.ending} with status {signed.exit_status}"
        elif read_left_out(self._file, self._key, origin):
            why = "some of its entries could not be sealed"
        else:
            return
        job = origin.receipt.observed.job
        cause = f"Job {job} failed, so its output may be unfinished: {why}."
        raise Refused("run-failed", cause, remedy)
