"""What a guest and the broker agree on about checkpoints.

A state is one history of checkpoints. It has the id of the job or standing order that began it.
"""

from hashlib import sha256
from typing import TypedDict

PATH = "/enclave/v1/checkpoint"
HEALTH_PATH = f"{PATH}-health"  # where a guest says that its checkpoints fail, or work again
COMMITTED = "enclave-checkpoint+jwt"  # the `typ` of the broker's statement of `Committed`
# The member of a `JobOrder`'s inputs that is a `Start`. It is no folder's path, so a guest that
# knows nothing of checkpoints refuses the job, and does not begin with empty folders.
INPUT = "state"


class Start(TypedDict):
    """Where a standing order's run, or a job that names its predecessor, goes on from."""

    head: str  # the last checkpoint's name, or "" if there is none yet
    key: str  # opens it
    number: int  # of the next checkpoint
    standing: bool  # if so, the broker must be given each key, for the next run
    statement: str


class Committed(TypedDict):
    """The broker's word on a state. From it the host learns what it may delete."""

    state: str
    job: str  # that writes to it
    number: int  # no later checkpoint will have this number, or a lower one
    kept: list[str]  # the names of the checkpoints in its history, with the current one last
    head: dict[str, object] | None  # the broker's whole record of the current one


def digest_of(key: str) -> str:
    """By this the broker knows a checkpoint's key when the owner gives it."""
    return sha256(key.encode()).hexdigest()


def name_of(number: int, digest: str) -> str:
    """The name of a checkpoint's file: the checkpoint that it was made for, and its SHA-256."""
    return f"{number}-{digest}"
