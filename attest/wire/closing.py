"""The closing statement: an enclave's last word on its run, signed with the key that it quoted.

The host carries the receipt that holds it, so nothing here may reveal the owner's data: no
exception's message, no file's name, no argument of a job.
"""

from collections.abc import Mapping, Sequence

CLOSING = "enclave-closing+jwt"  # its `typ`, for attest.wire.statements

# How the agent ended.
EXITED = "exited"
RAISED = "raised"
TERMINATED = "terminated"
CRASHED = "crashed"  # of any signal but SIGTERM


def closing_claims(
    *,
    broker: str,
    lease: str,
    job: str | None,
    manifest_sha256: str,
    ending: str,
    exit_status: int,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    failures: Sequence[str] = (),
) -> dict[str, object]:
    """`manifest_sha256` is of the measured config file, byte for byte.

    `inputs` and `outputs` give the SHA-256 of each sealed file, by its path in the manifest.
    `failures` says what the guest could not finish, such as an output.
    """
    return {
        "broker": broker,
        "lease": lease,
        "job": job,
        "manifest_sha256": manifest_sha256,
        "ending": ending,
        "exit_status": exit_status,
        "inputs": dict(inputs),
        "outputs": dict(outputs),
        "failures": list(failures),
    }
