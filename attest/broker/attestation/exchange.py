"""The KBS exchange: a challenge, and the attestation that starts or renews a lease."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from attest.broker.attestation.challenges import Challenge
from attest.broker.attestation.evidence import VerifiedEnclave, facts_with_tpm, verify_enclave
from attest.broker.core import Core, pick
from attest.broker.leases import relaying, results
from attest.broker.leases.holders import Caller, grants_for, record
from attest.broker.runs import checkpoints, orders
from attest.broker.runs.jobs import order_of, require_claimable
from attest.broker.secrets import SecretSource, are_stored, stored_version, unset
from attest.broker.store import runs
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.jobs import RESUME_SECONDS, Job, job_by_id
from attest.broker.store.leases import Lease, count_live, lease_by_id
from attest.broker.store.orders import StandingOrder, find_order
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


class Exchange:
    """Issues challenges, and turns their answers into leases."""

    def __init__(self, core: Core, secrets: SecretSource, issuer: str) -> None:
        self._core, self._secrets, self._issuer = core, secrets, issuer

    async def challenge(self, body: bytes) -> Challenge:
        core, hello = self._core, decode(body, Hello)
        if hello.version != kbs.VERSION:
            raise Refused("protocol-version", f"This broker speaks KBS {kbs.VERSION} only.")

        def issue(db: Queries) -> Challenge:
            key = core.settings(db).challenge_key
            core.platforms.verifier(hello.tee)  # refuses a TEE for which we have no root
            return Challenge.issue(key, core.lease_time(db), hello.tee)

        return await core.store.read(issue)

    async def attest(
        self, caller: Caller, read: Callable[[], Awaitable[bytes]]
    ) -> dict[str, object]:
        """Any attempt burns the nonce, even one whose body cannot be read."""
        core = self._core

        def resume(db: Queries) -> Challenge:
            challenge = Challenge.resume(core.settings(db).challenge_key, caller.session)
            challenge.require_unused(db, core.lease_time(db))
            return challenge

        async with core.refusals.auditing("attest", caller.peer):
            attempt = _Attempt(core, caller, await core.store.read(resume))
        try:
            shown = await attempt.verify(read)
            stored = are_stored(core, self._secrets)
            versions = None if stored else await attempt.versions(shown, self._secrets)
            return await core.store.write(partial(attempt.admit, shown, versions, self._issuer))
        except Exception as error:
            if isinstance(error, Problem):
                # Its frames hold the request's body, which must not stay in memory while we wait
                # for the disk. Clearing the frames would end other tasks, so they are only dropped.
                error.__traceback__ = error.__context__ = None
            # A closure would tie the error to this frame, and the connection to both, in a cycle.
            await core.store.write(partial(attempt.record_failure, error))
            if isinstance(error, Refused) and attempt.facts and attempt.facts.host:
                raise error.whole from None  # an enrolled host may know what it must change
            raise


class _Attempt:
    """One attestation. It notes how far it has come, for the record if it goes no further."""

    _enclave: VerifiedEnclave  # once `facts` is set
    facts: Facts | None = None
    _host: Host | None = None
    _job: Job | StandingOrder | None = None  # if this attestation is to be given its order

    def __init__(self, core: Core, caller: Caller, challenge: Challenge) -> None:
        self._core, self._caller, self._challenge = core, caller, challenge

    async def verify(self, read: Callable[[], Awaitable[bytes]]) -> Facts:
        """The facts that the evidence shows."""
        self._enclave = await verify_enclave(self._core, await read(), self._challenge)
        self.facts = self._enclave.facts  # for the record, if the TPM's evidence fails
        self.facts = facts_with_tpm(self._enclave, self._challenge.nonce)
        return self.facts

    async def versions(self, shown: Facts, secrets: SecretSource) -> dict[str, int]:
        """After a first look, so that another service hears only of requests that policy allows."""
        _, asked, _ = await self._core.store.read(lambda db: self._judge(db, shown))
        versions, job = {}, self._enclave.request.job
        for name in asked.secrets:
            if (version := await secrets.version(asked.agent, name, job)) is None:
                raise unset(asked.agent, name)
            versions[name] = version
        return versions

    def admit(
        self, shown: Facts, versions: Mapping[str, int] | None, issuer: str, db: Queries
    ) -> dict[str, object]:
        """The decision that counts: one transaction with the nonce, the lease and the record."""
        core, enclave, now = self._core, self._enclave, round(self._core.clock(), 3)
        lease_time = round(core.lease_time(db), 3)
        self._challenge.burn(db, lease_time)
        renewed, facts, grants = self._judge(db, shown)
        if versions is None:  # the store has them
            versions = {name: stored_version(core, db, facts.agent, name) for name in facts.secrets}
        renew = min(grant.renew for grant in grants)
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
            due=round(lease_time + renew, 3),
        )
        if renewed:
            lease.held, lease.opening, lease.budget = renewed.held, renewed.opening, renewed.budget
            lease.max_tokens = renewed.max_tokens
        else:
            self._begin(db, lease, grants)
        keep_sample(db, lease.platform, enclave.appraisal.quote)
        lease.attach(db, digest(self._challenge.session))
        seen = {"ppid": facts.ppid, "tcb_status": facts.tcb_status, "secrets": versions}
        record(core, db, self._caller, lease, "renew" if renewed else "attest", seen)
        terms = {
            "id": lease.id,
            "agent": facts.agent,
            "measurement": facts.measurement,
            "nonce": self._challenge.nonce,
            "iat": lease_time,
            "exp": lease.expires,
            "renew": renew,
            "steady_pcrs": sorted({index for grant in grants for index in grant.steady_pcrs}),
        }
        statement = statements.sign(statements.LEASE, terms, core.statement_key)
        token, _ = results.mint(core, db, lease, issuer, BROKER_AUDIENCE)
        ours: dict[str, object] = {"lease": statement, "secrets": versions}
        if self._job:
            state = checkpoints.take_over(core, db, lease, self._job)
            order = order_of(self._job, self._job.secrets(db, core.master), state)
            ours["order"] = jwe.encrypt(order, from_jwk(lease.key))
        return {"token": token, kbs.EXTENSION: ours}

    def _judge(self, db: Queries, shown: Facts) -> tuple[Lease | None, Facts, list[Grant]]:
        """The lease to renew, if any, the facts that count, and the grants that hold for them."""
        core, renewed, lease_id = self._core, None, self._enclave.request.lease
        try:
            if shown.host and (seen := self._enclave.claimed_host):
                # Its name may have gone to another TPM, or be waiting for approval again.
                hosts = find_hosts(db, name=seen.name, ak=seen.ak)
                if not (hosts and hosts[0].approved and hosts[0].ppid == seen.ppid):
                    raise Refused("unenrolled-tpm", f"The host {shown.host} has just been removed.")
                self._host = hosts[0]
            full = False  # then one of the order's leases ends before this one begins
            if lease_id is None and shown.job and (order := find_order(db, shown.job)):
                self._job, key = order, self._enclave.key if self._enclave.holds_key else None
                lease_id, full = orders.look(core, db, order, key)
            elif lease_id is None and shown.job is not None:
                self._job = self._claimed_job(db, shown.job, core.clock())
                lease_id = self._job.lease
            if lease_id is None:
                grants = core.settings(db).policy.grants
                caps = [each.max_leases or 0 for each in grants if each.agent == shown.agent]
                leaving = 1 if full else 0
                enough = max(caps, default=0) + leaving
                count = count_live(db, shown.agent, core.lease_time(db), enough)
                self.facts = replace(shown, competing_leases=count - leaving)
            else:
                renewed = self._own_lease(db, lease_id)
                renewed.require_live(core.lease_time(db))
                self.facts = _since(renewed.facts, shown)
            return renewed, self.facts, grants_for(core, db, self.facts)
        except Refused as refusal:
            if self._enclave.request.lease:
                raise  # only its holder gets far enough to hear why a lease was revoked
            raise withhold(refusal, shown) from None

    def _claimed_job(self, db: Queries, job_id: str, now: float) -> Job:
        """One that is open, or that this very key has just begun without hearing the answer."""
        job, enclave = job_by_id(db, job_id), self._enclave
        recent = enclave.holds_key and now < (job.began or 0) + RESUME_SECONDS
        if not (job.lease and recent and lease_by_id(db, job.lease).key == enclave.key):
            require_claimable(job, enclave.facts, now)
        return job

    def _own_lease(self, db: Queries, lease_id: str) -> Lease:
        """The lease that the enclave wants renewed, if it began with this key, code and request."""
        lease, enclave = lease_by_id(db, lease_id), self._enclave
        same = (lease.key, lease.job) == (enclave.key, enclave.request.job)
        if not (same and _IDENTITY(lease.facts) == _IDENTITY(enclave.facts)):
            raise Refused("not-lease-holder", "The lease belongs to another key, enclave or job.")
        if not enclave.holds_key:
            raise Refused("not-lease-holder", "The challenge was not signed with the lease's key.")
        return lease

    def _begin(self, db: Queries, lease: Lease, grants: list[Grant]) -> None:
        """A run's first attestation uses up its job, and is kept for its receipt."""
        facts, job, host, enclave = lease.facts, self._job, self._host, self._enclave
        if isinstance(job, StandingOrder):
            orders.begin(self._core, db, job, lease, enclave.request.replaces)
        elif job:
            job.begin(db, lease.id, lease.started)
        if job:
            lease.budget, lease.max_tokens = (job.max_requests, job.max_bytes), job.max_tokens
            relaying.note_job_budgets(db, lease, grants)
        note_rating(db, facts)
        quote, collateral = enclave.appraisal.quote, enclave.appraisal.collateral
        lease.opening = runs.open_run(
            db,
            runs.Proof(enclave.additional_evidence, quote, collateral),
            enclave.unverified_tpm.event_log if enclave.unverified_tpm else None,
            lease=lease.id,
            **pick(lease, "job", "started", "key"),
            private=bool(job and job.is_private),
            **pick(facts, "agent", "measurement", "tcb_status", "advisories"),
            host=host and pick(host, "name", "ek", "ak"),
            policy_version=self._core.settings(db).policy_version,
            nonce=self._challenge.nonce,
            tee=stored_tee(facts.tee),
        )

    def record_failure(self, failure: Exception, db: Queries) -> None:
        core, facts, peer = self._core, self.facts, self._caller.peer
        try:
            self._challenge.burn(db, core.lease_time(db))
        except Refused:
            facts = None  # it lost a race for its nonce: a copy, which anyone could have sent
        if not isinstance(failure, Refused) or failure.code == kbs.ORDER_FULL:
            return  # a run that stands by asks again and again
        if facts is None:
            if core.refusals.has_room_for(failure):
                core.record(db, "anonymous", "attest", {"peer": peer}, failure)
            return
        request = self._enclave.request
        asked = {"peer": peer, "lease": request.lease, "job": request.job}
        details = {**asked, "policy": core.settings(db).policy_version, "facts": facts}
        action = "renew" if request.lease else "attest"
        if failure.code == "unconfirmed-platform":
            note_waiting(db, facts, core.clock())
        ended = request.lease is not None and self._end_own_lease(db, request.lease, failure)
        # Anyone with a TEE has genuine quotes, and a bundle is no secret. So only the
        # end of a lease, and an enrolled host's run of known code, are sure of a record.
        known = knows_code(core.settings(db).policy, facts)
        sure = ended or (known and facts.host)
        if sure or core.refusals.has_room_for(failure, genuine=True, known=known):
            core.record(db, f"agent:{facts.agent}", action, details, failure)

    def _end_own_lease(self, db: Queries, lease_id: str, failure: Refused) -> bool:
        """A refused renewal ends its lease. Return whether this one did."""
        try:
            lease = self._own_lease(db, lease_id)
        except Refused:
            return False  # not its lease to lose
        was_open = not lease.ended
        lease.end(db, self._core.lease_time(db), failure.code, failure.cause)
        return was_open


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
