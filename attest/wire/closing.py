"""The closing statement: an enclave's last word on its run, signed with the key that it quoted.

The host carries the receipt that holds it, so nothing here may reveal the owner's data: no
exception's message, no file's name, no argument of a job.
"""

from typing import TypedDict

CLOSING = "enclave-closing+jwt"  # its `typ`, for attest.wire.statements

# How the agent ended.
EXITED = "exited"
RAISED = "raised"
TERMINATED = "terminated"
CRASHED = "crashed"  # of any signal but SIGTERM


class Outcome(TypedDict):
    """How a run ended. `inputs` and `outputs` have each sealed file's SHA-256, by its path."""

    ending: str
    exit_status: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    failures: list[str]  # what the guest could not finish, such as an output


class ClosingClaims(Outcome):
    """All that the statement says."""

    broker: str
    lease: str
    job: str | None
    manifest_sha256: str  # of the measured configuration, byte for byte
