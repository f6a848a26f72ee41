"""Jobs: the owner's single-use orders. The host learns a job's id, and nothing else of it."""

import msgspec

from attest.broker.core import Core
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Facts

# For this long, an enclave that never heard the answer to its attestation may ask again.
RESUME_SECONDS = 120.0
_NEW_JOB = "The owner makes another with `enclave broker job create`."


class SealedInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    digest: str  # SHA-256 of the whole sealed file
    key: str  # opens it

    def __repr__(self) -> str:
        return f"SealedInput(digest={self.digest!r})"


class Confidences(msgspec.Struct, frozen=True):
    """The part of a job that lies under the master key, until no enclave can ask for it."""

    args: tuple[str, ...] = ()
    keys: dict[str, str] = {}  # of the inputs

    def __repr__(self) -> str:
        return "Confidences(...)"


class Job(msgspec.Struct, kw_only=True):
    """All but its `Confidences`."""

    id: str
    agent: str
    measurement: str  # the only code that may run it
    argument_count: int
    inputs: dict[str, str]  # digests, by the folder's path in the manifest
    outputs: dict[str, tuple[str, ...]]  # recipients, likewise
    max_requests: int | None  # for each relayed secret
    max_bytes: int | None
    created: float
    expires: float  # it must begin before then
    cancelled: bool = False
    lease: str | None = None  # of its one run
    began: float | None = None

    @property
    def is_private(self) -> bool:
        """Whether its run handles anything that the host may not read."""
        return self._confides or bool(self.outputs)

    @property
    def _confides(self) -> bool:
        return bool(self.argument_count or self.inputs)

    def add(self, core: Core, db: Queries, confidences: Confidences) -> None:
        content = msgspec.json.encode(self).decode()
        row = (self.id, self.created, self.expires if self._confides else None, content)
        db.run("INSERT INTO jobs VALUES (?, ?, NULL, ?, ?)", *row)
        if self._confides:
            core.master.put(db, _label(self.id), msgspec.json.encode(confidences))

    def require_for(self, facts: Facts) -> None:
        if (self.agent, self.measurement) != (facts.agent, facts.measurement):
            raise Refused(
                "job-mismatch",
                f"The job is for {self.agent} with measurement {self.measurement}; "
                f"this is {facts.agent} with measurement {facts.measurement}.",
                "Run the bundle that the job was made for.",
            )

    def require_open(self, now: float) -> None:
        if self.lease:
            raise Refused("job-used", "The job has been used, and serves one run only.", _NEW_JOB)
        if self.cancelled:
            raise Refused("job-cancelled", "The job was cancelled.", _NEW_JOB)
        if now >= self.expires:
            raise Refused("job-expired", "The job expired before it began.", _NEW_JOB)

    def begin(self, db: Queries, lease: str, now: float) -> None:
        """In the transaction that found it open, so that of two runs only one can."""
        self.lease, self.began = lease, now
        self._save(db, now + RESUME_SECONDS if self._confides else None)

    def cancel(self, core: Core, db: Queries) -> None:
        self.cancelled = True
        self._save(db, None)
        core.master.delete(db, _label(self.id))

    def order(self, core: Core, db: Queries) -> bytes:
        """What the guest finds in `attester.order`. It leaves only encrypted to the lease's key."""
        kept = Confidences()
        if self._confides:
            kept = msgspec.json.decode(core.master.get(db, _label(self.id)), type=Confidences)
        inputs = {path: SealedInput(named, kept.keys[path]) for path, named in self.inputs.items()}
        terms = {name: getattr(self, name) for name in ("id", "agent", "measurement", "outputs")}
        return msgspec.json.encode({"args": kept.args, "inputs": inputs, **terms})

    def _save(self, db: Queries, keys_until: float | None) -> None:
        db.run(
            "UPDATE jobs SET begun_by = ?, keys_until = ?, content = ? WHERE id = ?",
            self.measurement if self.lease else None,
            keys_until,
            msgspec.json.encode(self).decode(),
            self.id,
        )


_DECODER = msgspec.json.Decoder(Job)


def job_by_id(db: Queries, job_id: str) -> Job:
    row = db.one("SELECT content FROM jobs WHERE id = ?", job_id)
    if not row:
        raise Refused(
            "unknown-job",
            "This broker knows no such job.",
            "Give the id that `enclave broker job create` printed.",
        )
    return _DECODER.decode(row[0])


def latest_jobs(db: Queries, count: int) -> list[Job]:
    rows = db.all("SELECT content FROM jobs ORDER BY created DESC, id LIMIT ?", count)
    return [_DECODER.decode(content) for (content,) in reversed(rows)]


def sweep(core: Core, db: Queries, now: float) -> None:
    """Erase the arguments and keys that no enclave can ask for any more."""
    erased = db.all("UPDATE jobs SET keys_until = NULL WHERE keys_until < ? RETURNING id", now)
    for (job_id,) in erased:
        core.master.delete(db, _label(job_id))


def cancel_unbegun(core: Core, db: Queries) -> None:
    """After a restore: any of them may have run since the backup was taken."""
    for (content,) in db.all("SELECT content FROM jobs WHERE begun_by IS NULL"):
        _DECODER.decode(content).cancel(core, db)


def _label(job_id: str) -> str:
    return f"job/{job_id}"
