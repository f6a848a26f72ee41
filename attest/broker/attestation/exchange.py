"""The KBS exchange: a challenge, and the attestation that starts or renews a lease."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from attest.broker.attestation.challenges import Challenge
from attest.broker.attestation.evidence import VerifiedEnclave, facts_with_tpm, verify_enclave
from attest.broker.core import Core
from attest.broker.leases import relaying, results
from attest.broker.leases.holders import Caller, record
from attest.broker.leases.standing import grants_for
from attest.broker.runs.jobs import order_of, require_claimable
from attest.broker.secrets.sources import SecretSource, are_stored, stored_version, unset
from attest.broker.store import runs
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.jobs import RESUME_SECONDS, Job, job_by_id
from attest.broker.store.leases import Lease, count_live, lease_by_id
from attest.broker.store.platforms import keep_sample, note_rating, note_waiting
from attest.broker.store.schema import Queries
from attest.errors import Problem, Refused
from attest.evidence.messages import Hello, decode
from attest.evidence.verifier import stored_tee
from attest.policy import Facts, Grant, knows_code
from attest.policy.disclosure import withhold
from attest.policy.model import BROKER_AUDIENCE
from attest.wire import jwe, kbs, statements
from attest.wire.keys import from_jwk

_IDENTITY = attrgetter("agent", "tee", "measurement", "ppid")  # what a renewal may not change


class _Attempt:
    """How far one attestation has come, for the record if it goes no further."""

    def __init__(self, caller: Caller, challenge: Challenge) -> None:
        self.caller, self.challenge = caller, challenge
        self.enclave: VerifiedEnclave | None = None
        self.facts: Facts | None = None
        self.host: Host | None = None
        self.job: Job | None = None  # if this attestation is to be given its order


class Exchange:
    """Issues challenges, and turns their answers into leases."""

    def __init__(self, core: Core, secrets: SecretSource, issuer: str) -> None:
        self._core, self._secrets, self._issuer = core, secrets, issuer

    async def challenge(self, body: bytes) -> Challenge:
        core, hello = self._core, decode(body, Hello)
        if hello.version != kbs.VERSION:
            raise Refused("protocol-version", f"This broker speaks KBS {kbs.VERSION} only.")
        core.platforms.verifier(hello.tee)  # refuses a TEE for which we have no root

        def issue(db: Queries) -> Challenge:
            return Challenge.issue(core.settings(db).challenge_key, core.lease_time(db), hello.tee)

        return await core.store.read(issue)

    async def attest(
        self, caller: Caller, read: Callable[[], Awaitable[bytes]]
    ) -> dict[str, object]:
        """Any attempt burns the nonce, even one whose body cannot be read."""
        core = self._core
        async with core.refusals.auditing("attest", caller.peer):
            challenge = await core.store.read(lambda db: self._resume(db, caller))
        attempt = _Attempt(caller, challenge)
        try:
            enclave = attempt.enclave = await verify_enclave(core, await read(), challenge)
            facts = attempt.facts = await facts_with_tpm(core, enclave, challenge.nonce)
            stored = are_stored(core, self._secrets)
            versions = None if stored else await self._versions(attempt, enclave, facts)
            return await core.store.write(
                lambda db: self._admit(db, attempt, enclave, facts, versions)
            )
        except Exception as error:
            if isinstance(error, Problem):
                # Its frames hold the request's body, which must not stay in memory while we wait
                # for the disk. Clearing the frames would end other tasks, so they are only dropped.
                error.__traceback__ = error.__context__ = None
            # A closure would tie the error to this frame, and the connection to both, in a cycle.
            await core.store.write(partial(self._record_failure, attempt=attempt, failure=error))
            if isinstance(error, Refused) and attempt.facts and attempt.facts.host:
                raise error.whole from None  # an enrolled host may know what it must change
            raise

    def _resume(self, db: Queries, caller: Caller) -> Challenge:
        challenge = Challenge.resume(self._core.settings(db).challenge_key, caller.session)
        challenge.require_unused(db, self._core.lease_time(db))
        return challenge

    def _judge(
        self, db: Queries, attempt: _Attempt, enclave: VerifiedEnclave, facts: Facts
    ) -> tuple[Lease | None, Facts, list[Grant]]:
        try:
            return self._apply_rules(db, attempt, enclave, facts)
        except Refused as refusal:
            if enclave.request.lease:
                raise  # only its holder gets far enough to hear why a lease was revoked
            raise withhold(refusal, facts) from None

    def _apply_rules(
        self, db: Queries, attempt: _Attempt, enclave: VerifiedEnclave, facts: Facts
    ) -> tuple[Lease | None, Facts, list[Grant]]:
        core, renewed = self._core, None
        if facts.tpm and facts.host:
            if not (hosts := find_hosts(db, name=facts.host)):
                raise Refused("unenrolled-tpm", f"The host {facts.host} has just been removed.")
            attempt.host = hosts[0]
        lease_id = enclave.request.lease
        if lease_id is None and facts.job is not None:
            attempt.job = _claimed_job(db, enclave, facts.job, core.clock())
            lease_id = attempt.job.lease
        if lease_id is None:
            count = count_live(db, facts.agent, core.lease_time(db), self._cap(db, facts))
            attempt.facts = replace(facts, competing_leases=count)
        else:
            renewed = _own_lease(db, enclave, lease_id)
            renewed.require_live(core.lease_time(db))
            attempt.facts = _since(renewed.facts, facts)
        return renewed, attempt.facts, grants_for(core, db, attempt.facts)

    def _cap(self, db: Queries, facts: Facts) -> int:
        """The agent's highest max_leases, or 0 if it has none."""
        grants = self._core.settings(db).policy.grants
        return max(
            (each.max_leases or 0 for each in grants if each.agent == facts.agent), default=0
        )

    async def _versions(
        self, attempt: _Attempt, enclave: VerifiedEnclave, facts: Facts
    ) -> dict[str, int]:
        """After a first look, so that another service hears only of requests that policy allows."""
        _, asked, _ = await self._core.store.read(
            lambda db: self._judge(db, attempt, enclave, facts)
        )
        versions, job = {}, enclave.request.job
        for name in asked.secrets:
            if (version := await self._secrets.version(asked.agent, name, job)) is None:
                raise unset(asked.agent, name)
            versions[name] = version
        return versions

    def _admit(
        self,
        db: Queries,
        attempt: _Attempt,
        enclave: VerifiedEnclave,
        facts: Facts,
        versions: Mapping[str, int] | None,  # None if the store has them
    ) -> dict[str, object]:
        """The decision that counts: one transaction with the nonce, the lease and the record."""
        core, now = self._core, round(self._core.clock(), 3)
        lease_time = round(core.lease_time(db), 3)
        attempt.challenge.burn(db, lease_time)
        renewed, facts, grants = self._judge(db, attempt, enclave, facts)
        if versions is None:
            versions = {name: stored_version(core, db, facts.agent, name) for name in facts.secrets}
        lease = Lease(
            id=renewed.id if renewed else os.urandom(16).hex(),
            key=enclave.key,
            job=enclave.request.job,
            platform=enclave.appraisal.platform,
            facts=facts,
            started=renewed.started if renewed else now,
            renewed=now,
            expires=round(lease_time + min(grant.lifetime for grant in grants), 3),
            began=renewed.since if renewed else lease_time,
        )
        if renewed:
            lease.held, lease.opening, lease.budget = renewed.held, renewed.opening, renewed.budget
        else:
            self._begin(db, attempt, enclave, lease, grants)
        keep_sample(db, lease.platform, enclave.appraisal.quote)
        lease.attach(db, digest(attempt.challenge.session))
        seen = {"ppid": facts.ppid, "tcb_status": facts.tcb_status, "secrets": versions}
        record(core, db, attempt.caller, lease, "renew" if renewed else "attest", seen)
        terms = {
            "id": lease.id,
            "agent": facts.agent,
            "measurement": facts.measurement,
            "nonce": attempt.challenge.nonce,
            "iat": lease_time,
            "exp": lease.expires,
            "renew": min(grant.renew for grant in grants),
            "steady_pcrs": sorted({index for grant in grants for index in grant.steady_pcrs}),
        }
        statement = statements.sign(statements.LEASE, terms, core.statement_key)
        token, _ = results.mint(core, db, lease, self._issuer, BROKER_AUDIENCE)
        ours: dict[str, object] = {"lease": statement, "secrets": versions}
        if attempt.job:
            order = order_of(attempt.job, attempt.job.secrets(db, core.master))
            ours["order"] = jwe.encrypt(order, from_jwk(lease.key))
        return {"token": token, kbs.EXTENSION: ours}

    def _begin(
        self,
        db: Queries,
        attempt: _Attempt,
        enclave: VerifiedEnclave,
        lease: Lease,
        grants: list[Grant],
    ) -> None:
        """A run's first attestation uses up its job, and is kept for its receipt."""
        facts, job, host, tpm = lease.facts, attempt.job, attempt.host, enclave.unverified_tpm
        if job:
            job.begin(db, lease.id, lease.started)
            lease.budget = job.max_requests, job.max_bytes
            relaying.note_job_budgets(db, lease, grants)
        note_rating(db, facts)
        quote, collateral = enclave.appraisal.quote, enclave.appraisal.collateral
        lease.opening = runs.open_run(
            db,
            runs.Proof(enclave.additional_evidence, quote, collateral),
            tpm.event_log if tpm else None,
            lease=lease.id,
            job=lease.job,
            private=bool(job and job.is_private),
            agent=facts.agent,
            measurement=facts.measurement,
            tcb_status=facts.tcb_status,
            advisories=facts.advisories,
            host=host and {"name": host.name, "ek": host.ek, "ak": host.ak},
            policy_version=self._core.settings(db).policy_version,
            started=lease.started,
            nonce=attempt.challenge.nonce,
            key=lease.key,
            tee=stored_tee(facts.tee),
        )

    def _record_failure(self, db: Queries, attempt: _Attempt, failure: Exception) -> None:
        core, enclave, peer = self._core, attempt.enclave, attempt.caller.peer
        try:
            attempt.challenge.burn(db, core.lease_time(db))
        except Refused:
            enclave = None  # it lost a race for its nonce: a copy, which anyone could have sent
        if not isinstance(failure, Refused):
            return
        if enclave is None:
            core.refusals.note(db, "attest", peer, failure)
            return
        facts, request = attempt.facts or enclave.facts, enclave.request
        asked = {"peer": peer, "lease": request.lease, "job": request.job}
        details = {**asked, "policy": core.settings(db).policy_version, "facts": facts}
        action = "renew" if request.lease else "attest"
        if failure.code == "unconfirmed-platform":
            note_waiting(db, facts, core.clock())
        ended = _end_own_lease(db, enclave, failure, core.lease_time(db))
        # Anyone with a TEE has genuine quotes, and a bundle is no secret. So only the
        # end of a lease, and an enrolled host's run of known code, are sure of a record.
        known = knows_code(core.settings(db).policy, facts)
        sure = ended or (known and facts.host)
        if sure or core.refusals.has_room_for(failure, genuine=True, known=known):
            core.record(db, f"agent:{facts.agent}", action, details, failure)


def _end_own_lease(db: Queries, enclave: VerifiedEnclave, failure: Refused, now: float) -> bool:
    """A refused renewal ends its lease. Return whether this one did."""
    if enclave.request.lease is None:
        return False
    try:
        lease = _own_lease(db, enclave, enclave.request.lease)
    except Refused:
        return False  # not its lease to lose
    was_open = not lease.ended
    lease.end(db, now, failure.code, failure.cause)
    return was_open


def _claimed_job(db: Queries, enclave: VerifiedEnclave, job_id: str, now: float) -> Job:
    """One that is open, or that this very key has just begun without hearing the answer."""
    job = job_by_id(db, job_id)
    recent = enclave.holds_key and now < (job.began or 0) + RESUME_SECONDS
    if job.lease and recent and lease_by_id(db, job.lease).key == enclave.key:
        return job
    require_claimable(job, enclave.facts, now)
    return job


def _own_lease(db: Queries, enclave: VerifiedEnclave, lease_id: str) -> Lease:
    """The lease that an enclave wants renewed, if it began with this key, code and request."""
    lease = lease_by_id(db, lease_id)
    same = (lease.key, lease.job) == (enclave.key, enclave.request.job)
    if not (same and _IDENTITY(lease.facts) == _IDENTITY(enclave.facts)):
        raise Refused("not-lease-holder", "The lease belongs to another key, enclave or job.")
    if not enclave.holds_key:
        raise Refused("not-lease-holder", "The challenge was not signed with the lease's key.")
    return lease


def _since(before: Facts, now: Facts) -> Facts:
    """The facts of a renewal, with what has changed on the host since the lease began."""
    if before.host not in (None, now.host):
        raise Refused("host-changed", f"The lease needs a quote from the TPM of {before.host}.")
    tpm = now.tpm
    if before.tpm and tpm:
        changed = {index for index, old in before.tpm.pcrs.items() if tpm.pcrs.get(index) != old}
        tpm = replace(tpm, changed_pcrs=tuple(sorted(changed.union(before.tpm.changed_pcrs))))
    # An enclave keeps what it was given, so asking for less must not shed a secret's conditions.
    secrets = tuple(dict.fromkeys([*before.secrets, *now.secrets]))
    return replace(now, secrets=secrets, tpm=tpm, competing_leases=before.competing_leases)
