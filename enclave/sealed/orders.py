"""From the owner's sealed files to the terms of a job."""

from pathlib import Path

from attest.broker.jobs import SealedInput
from attest.errors import BadInput
from enclave.sealed.keys import OwnerKey
from enclave.sealed.opening import Origin, read_label, require_own


class Candidate:
    """A file that the owner wants as an input. Its key is given out once its sender is known."""

    def __init__(self, file: Path, key: OwnerKey) -> None:
        self._file, self._key = file, key
        self._label, self._digest = read_label(file, key)
        self.claimed_job = str(self._label.get("job", ""))  # anyone's word, until `accept`

    def accept(self, origin: Origin | None) -> SealedInput:
        """With no `origin`, the owner must have sealed it."""
        if origin:
            origin.require(self._file, self._digest)
        else:
            require_own(self._file, self._label, self._key, "--from-job ID")
        if self._label["key"].strip().upper() in self._key.identities:
            raise BadInput(f"{self._file} names the owner's own key as its key.", "Seal it again.")
        return SealedInput(self._digest, self._label["key"])
