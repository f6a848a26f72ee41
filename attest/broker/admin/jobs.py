"""Ordering single runs, and seeing what became of them."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec

from attest.base.documents import Shape, number
from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.leases import records
from attest.broker.leases.holders import Caller
from attest.broker.runs import closing, jobs
from attest.broker.runs import records as runs
from attest.broker.runs.jobs import Confidences, Job, SealedInput
from attest.broker.store.schema import Queries, T
from attest.errors import BadInput, Refused
from attest.policy import Policy
from attest.policy.keys import DIGEST, JOB, NAME

DEFAULT_LIFETIME = 24 * 3600.0
MAX_LIFETIME = 366 * 24 * 3600.0
MAX_ARGUMENT_BYTES = 128 * 1024
MAX_FOLDERS = 64
MAX_RECIPIENTS = 16
MAX_WORD_CHARACTERS = 256  # of a key or a recipient
MAX_PATH_CHARACTERS = 1024
MAX_LISTED = 10_000

_MAX_CHOICES_SHOWN = 4
_AMOUNT = number(0, 1 << 50)

State = Literal["open", "expired", "cancelled", "revoked", "running", "closed", "never-closed"]


class JobStatus(Job, kw_only=True):
    state: State
    exit_status: int | None = None  # once it has closed, as the enclave asserted
    failures: tuple[str, ...] = ()  # what the enclave could not finish
    closed_late: bool = False


class JobAdmin(AdminBase):
    @changes
    async def create_job(
        self,
        agent: str,
        *,
        measurement: str | None = None,
        args: Sequence[str] = (),
        inputs: Mapping[str, SealedInput] | None = None,
        outputs: Mapping[str, Sequence[str]] | None = None,
        max_requests: int | None = None,
        max_bytes: int | None = None,
        lifetime: float = DEFAULT_LIFETIME,
    ) -> Job:
        """Order one run, which must begin within `lifetime` seconds.

        `measurement` may be left out if the policy allows the agent exactly one.
        `inputs` and `outputs` go by the folders' paths in the manifest. `outputs` gives
        recipients. The budget is for each relayed secret, and lifts none of the policy's.
        """
        if not 0 < lifetime <= MAX_LIFETIME:
            raise BadInput("A job's expiry must lie in the future, and within 366 days.")
        inputs, outputs, now = _folders(inputs), _folders(outputs), round(self.core.clock(), 3)
        keys = {path: _word(each.key, "An input's key") for path, each in inputs.items()}
        confidences, agent = Confidences(_arguments(args), keys), checked(NAME, agent, "agent")
        if measurement is None:
            settings = await self.core.store.read(self.core.settings)
            measurement = _only_code(settings.policy, agent, self.core.now())
        job = Job(
            id=os.urandom(16).hex(),
            agent=agent,
            measurement=checked(DIGEST, measurement, "measurement"),
            argument_count=len(args),
            inputs={path: checked(DIGEST, each.digest, "digest") for path, each in inputs.items()},
            outputs={path: _recipients(each) for path, each in outputs.items()},
            max_requests=_optional(_AMOUNT, max_requests, "max_requests"),
            max_bytes=_optional(_AMOUNT, max_bytes, "max_bytes"),
            created=now,
            expires=now + lifetime,
        )

        def add(db: Queries) -> None:
            job.add(self.core, db, confidences)
            terms = {name: getattr(job, name) for name in _AUDITED}
            self._record(db, "add-job", job=job.id, **terms)

        await self.core.store.write(add)
        return job

    @changes
    async def cancel_job(self, job: str) -> None:
        """Withdraw a job that has not begun, and erase its arguments and keys."""

        def cancel(db: Queries) -> None:
            found = known_job(db, job)
            if found.lease:
                raise BadInput(
                    "The job has begun.", f"Stop it with `enclave broker revoke --job {found.id}`."
                )
            if not found.cancelled:
                found.cancel(self.core, db)
                self._record(db, "cancel-job", job=found.id)

        await self.core.store.write(cancel)

    @reads
    async def job(self, job: str) -> JobStatus:
        return await self.core.store.read(lambda db: self._job_status(db, known_job(db, job)))

    @reads
    async def jobs(self, last: int = 100) -> list[JobStatus]:
        """The latest jobs, oldest first."""
        count = checked(number(1, MAX_LISTED), last, "last")
        return await self.core.store.read(
            lambda db: [self._job_status(db, job) for job in jobs.latest_jobs(db, count)]
        )

    @reads
    async def receipt(self, run: str) -> bytes:
        """The receipt of a run, by its lease's id or its job's."""
        wanted: str = checked(JOB, run, "id")

        def lease_of(db: Queries) -> str:
            try:
                job = jobs.job_by_id(db, wanted)
            except Refused:
                return wanted
            if job.lease is None:
                raise Refused("not-closed", "The job has not begun, so it has no receipt.")
            return job.lease

        from attest.broker.runs.receipts import issue

        return await issue(self.core, await self.core.store.read(lease_of))

    @changes
    async def close_late(self, kept: closing.Request) -> None:
        """Close a run with the statement that its host kept. Doing it again changes nothing."""
        core, caller = self.core, Caller(self._actor)
        request = msgspec.structs.replace(kept, late=True)
        if await closing.closed_already(core, request):
            return
        lease, asserted = await closing.authenticate(core, request)
        try:
            await closing.countersign(core, caller, request, lease, asserted)
        except Refused as refusal:
            await closing.record_refusal(core, caller, lease, refusal)
            raise

    def _job_status(self, db: Queries, job: Job) -> JobStatus:
        fields = msgspec.structs.asdict(job)
        if job.lease and (ended := runs.ending_of(db, job.lease)):
            claims = ended.claims
            outcome = {"exit_status": claims["exit_status"], "failures": tuple(claims["failures"])}
            return JobStatus(**fields, state="closed", closed_late=ended.late, **outcome)
        return JobStatus(**fields, state=self._unclosed_state(db, job))

    def _unclosed_state(self, db: Queries, job: Job) -> State:
        now = self.core.clock()
        if db.one("SELECT 1 FROM revocations WHERE kind = 'job' AND subject = ?", job.id):
            return "revoked"
        if job.lease is None:
            return "cancelled" if job.cancelled else "expired" if now >= job.expires else "open"
        try:
            records.lease_by_id(db, job.lease).require_live(self.core.lease_time(db))
        except Refused:
            return "never-closed"
        return "running"


_AUDITED = (
    *("agent", "measurement", "inputs", "outputs"),
    *("max_requests", "max_bytes", "expires"),
)


def known_job(db: Queries, job: str) -> Job:
    try:
        return jobs.job_by_id(db, checked(JOB, job, "job"))
    except Refused as refusal:
        raise BadInput(refusal.cause, "See `enclave broker job list`.") from None


def _only_code(policy: Policy, agent: str, now: datetime) -> str:
    """Never "whatever is allowed": the host would choose which code gets the job's keys."""
    grants = [
        grant
        for grant in policy.grants
        if grant.agent == agent and (grant.expires is None or now < grant.expires)
    ]
    codes = [code for grant in reversed(grants) for code in grant.measurements or ()]
    signers = [f"any code from signer {each.mrsigner}" for each in grants if not each.measurements]
    if len(set(codes)) == 1 and not signers:
        return codes[0]
    if not (choices := [*dict.fromkeys([*signers, *codes])]):
        raise BadInput(
            f"The policy allows no code for {agent}.", "Run `enclave broker allow BUNDLE` first."
        )
    more = len(choices) - _MAX_CHOICES_SHOWN
    shown = ", ".join(choices[:_MAX_CHOICES_SHOWN]) + f" and {more:,} more" * (more > 0)
    raise BadInput(
        f"A job is for one measurement, and for {agent} the policy allows {shown}.",
        "Name it with --measurement. `enclave inspect BUNDLE` prints a bundle's.",
    )


def _optional(shape: Shape, value: object, what: str) -> Any:
    return None if value is None else checked(shape, value, what)


def _arguments(args: Sequence[str]) -> tuple[str, ...]:
    if isinstance(args, str):
        raise BadInput("`args` is one string.", "Give a list of words.")
    if any(re.search("[\0\ud800-\udfff]", word) for word in args):
        raise BadInput("An argument holds a NUL, or bytes that are not UTF-8.", "Encode it.")
    if sum(len(word.encode()) + 1 for word in args) > MAX_ARGUMENT_BYTES:
        raise BadInput(
            f"The arguments are longer than {MAX_ARGUMENT_BYTES:,} bytes.",
            "Pass large input through a sealed folder.",
        )
    return tuple(args)


def _folders(given: Mapping[str, T] | None) -> Mapping[str, T]:
    if len(given := given or {}) > MAX_FOLDERS:
        raise BadInput(f"A job has up to {MAX_FOLDERS} inputs, and as many outputs.")
    for path in given:
        if not (path.startswith("/") and path.isprintable() and len(path) <= MAX_PATH_CHARACTERS):
            raise BadInput(
                f"{path[:80]!r} is not the path of a folder.",
                "Write it as `path` stands in the manifest, such as /data.",
            )
    return given


def _recipients(given: Sequence[str]) -> tuple[str, ...]:
    if isinstance(given, str) or not 0 < len(given) <= MAX_RECIPIENTS:
        raise BadInput(f"An output takes a list of 1 to {MAX_RECIPIENTS} recipients.")
    return tuple(_word(each, "A recipient") for each in given)


def _word(text: str, what: str) -> str:
    # The value is not repeated: it may be a key.
    if not re.fullmatch(f"[!-~]{{1,{MAX_WORD_CHARACTERS}}}", text):
        raise BadInput(f"{what} is one word of ASCII, of up to {MAX_WORD_CHARACTERS} characters.")
    return text
