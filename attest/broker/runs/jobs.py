"""Who may begin a job, and the order that its enclave is then given."""

import msgspec

from attest.broker.core import pick
from attest.broker.store.jobs import Job, JobSecrets, Terms
from attest.errors import Refused
from attest.evidence.verifier import DEFAULT_TEE
from attest.policy import Facts
from attest.wire import checkpoints

_NEW_JOB = "The owner makes another with `enclave broker job create`."


class SealedInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A sealed file that a job's run starts from."""

    digest: str  # SHA-256 of the whole sealed file
    key: str  # opens it

    def __repr__(self) -> str:
        return f"SealedInput(digest={self.digest!r})"


def require_claimable(job: Job, facts: Facts, now: float) -> None:
    """Raise Refused unless the job is still open, and is for this agent and code."""
    if job.lease:
        raise Refused("job-used", "The job has been used, and serves one run only.", _NEW_JOB)
    if job.cancelled:
        raise Refused("job-cancelled", "The job was cancelled.", _NEW_JOB)
    if now >= job.expires:
        raise Refused("job-expired", "The job expired before it began.", _NEW_JOB)
    if (job.agent, job.measurement) != (facts.agent, facts.measurement):
        raise Refused(
            "job-mismatch",
            f"The job is for {job.agent} with measurement {job.measurement}; "
            f"this is {facts.agent} with measurement {facts.measurement}.",
            "Run the bundle that the job was made for.",
        )
    if facts.tee not in (job.tees or (DEFAULT_TEE,)):
        cause = f"No grant allowed this code on the TEE {facts.tee!r} when the job was made."
        raise Refused("job-mismatch", cause, _NEW_JOB)


def order_of(job: Terms, secrets: JobSecrets, state: checkpoints.Start | None = None) -> bytes:
    """The guest's `kbs.JobOrder`. It leaves only encrypted to the lease's key."""
    inputs: dict[str, object] = {checkpoints.INPUT: state} if state else {}
    inputs |= {path: SealedInput(named, secrets.keys[path]) for path, named in job.inputs.items()}
    terms = pick(job, "id", "agent", "outputs", *(["measurement"] if isinstance(job, Job) else []))
    return msgspec.json.encode({"args": secrets.args, "inputs": inputs, **terms})
