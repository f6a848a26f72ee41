"""The host's store of checkpoint files. Nothing that it returns is trusted."""

from hashlib import sha256
from typing import Literal

from attest.wire.checkpoints import name_of
from enclave.contract.sealed import MAX_CHECKPOINT_FILE_BYTES
from enclave.contract.sealed.messages import Commitment, FetchPart, StorePart
from enclave.guest.failures import HostFailure
from enclave.guest.sealed.transfer import connected, send_frame

Kind = Literal["root", "pack"]

_WHAT = "a checkpoint"
_FRAME_BYTES = 2**20


class Missing(HostFailure):
    """The host says that it lacks a file of the checkpoint."""

    def __init__(self) -> None:
        super().__init__("checkpoint-missing", "The host lacks a file of the last checkpoint.")


class Host:
    """`number` is that of the checkpoint which is being made."""

    def __init__(self, number: int) -> None:
        self.number = number

    def fetch(self, kind: Kind, name: str) -> bytes:
        with connected(_WHAT) as runner:
            if runner.ask(FetchPart(part=kind, name=name)).get("missing"):
                raise Missing
            pieces, size = [], 0
            while size <= MAX_CHECKPOINT_FILE_BYTES and (piece := runner.stream.read(_FRAME_BYTES)):
                pieces.append(piece)
                size += len(piece)
            return b"".join(pieces)

    def store(self, kind: Kind, sealed: bytes) -> str:
        """Return the file's name, once the host says that it is durable."""
        name = name_of(self.number, sha256(sealed).hexdigest())
        with connected(_WHAT) as runner:
            runner.ask(StorePart(part=kind, name=name))
            for start in range(0, len(sealed), _FRAME_BYTES):
                send_frame(runner, sealed[start : start + _FRAME_BYTES])
            send_frame(runner, b"")
            if runner.read_reply().get("missing"):
                raise Missing
        return name

    def tell(self, statement: str) -> None:
        with connected(_WHAT) as runner:
            runner.ask(Commitment(statement=statement))
