"""The KBS exchange: challenge, attestation, and what a lease then entitles its holder to."""

import os
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from attest.broker import leases, results
from attest.broker.challenges import Challenge
from attest.broker.core import Core, digest
from attest.broker.evidence import Appraiser, VerifiedEnclave
from attest.broker.hosts import find_hosts
from attest.broker.leases import Lease
from attest.broker.messages import Hello, decode
from attest.broker.refusals import StrangerLog
from attest.broker.secrets import SecretSource
from attest.broker.store import Queries, T
from attest.errors import Refused
from attest.policy import Facts, Grant
from attest.policy.model import BROKER_AUDIENCE
from attest.wire import jwe, kbs, statements
from attest.wire.keys import from_jwk


class Caller(NamedTuple):
    """Who is asking, on its own word."""

    peer: str
    session: str = ""
    bearer: str = ""


class _Attempt:
    """How far one attestation has come, for the record if it goes no further."""

    def __init__(self, caller: Caller, challenge: Challenge) -> None:
        self.caller, self.challenge = caller, challenge
        self.enclave: VerifiedEnclave | None = None
        self.facts: Facts | None = None


class Exchange:
    def __init__(
        self, core: Core, secrets: SecretSource, strangers: StrangerLog, issuer: str
    ) -> None:
        self._core, self._secrets, self._strangers = core, secrets, strangers
        self._issuer = issuer
        self._appraiser = Appraiser(core)

    async def challenge(self, body: bytes) -> Challenge:
        hello = decode(body, Hello)
        if hello.version != kbs.VERSION:
            raise Refused("protocol-version", f"This broker speaks KBS {kbs.VERSION} only.")
        if hello.tee != "sgx":
            raise Refused("unsupported-tee", "This broker releases secrets to SGX enclaves only.")
        settings = await self._core.store.read(self._core.settings)
        return Challenge.issue(settings.challenge_key, self._core.clock())

    async def attest(
        self, caller: Caller, read: Callable[[], Awaitable[bytes]]
    ) -> dict[str, object]:
        """Any attempt burns the nonce, even one whose body cannot be read."""
        core = self._core
        try:
            challenge = await core.store.read(lambda db: self._resume(db, caller))
        except Refused as refusal:
            await self._strangers.write("attest", caller.peer, refusal)
            raise
        attempt = _Attempt(caller, challenge)
        try:
            enclave = attempt.enclave = await self._appraiser.enclave(await read(), challenge.nonce)
            facts = attempt.facts = await self._appraiser.with_tpm(enclave, challenge.nonce)
            # A first look, so that the source of secrets hears only of requests that policy allows.
            await core.store.read(lambda db: self._judge(db, attempt, enclave, facts))
            versions = await self._versions(facts, enclave.wish.job)
            return await core.store.write(
                lambda db: self._admit(db, attempt, enclave, facts, versions)
            )
        except Exception as error:
            failure = error
            traceback.clear_frames(error.__traceback__)  # or a flood's bodies wait on the disk too
            await core.store.write(lambda db: self._turn_away(db, attempt, failure))
            raise

    def _resume(self, db: Queries, caller: Caller) -> Challenge:
        challenge = Challenge.resume(self._core.settings(db).challenge_key, caller.session)
        challenge.require_unused(db, self._core.clock())
        return challenge

    def _judge(
        self, db: Queries, attempt: _Attempt, enclave: VerifiedEnclave, facts: Facts
    ) -> tuple[Lease | None, Facts, list[Grant]]:
        core, renewed = self._core, None
        if facts.tpm and facts.host and not find_hosts(db, name=facts.host):
            raise Refused("unenrolled-tpm", f"The host {facts.host} has just been removed.")
        if enclave.wish.lease is None:
            grants = core.settings(db).policy.grants
            caps = [grant.max_leases or 0 for grant in grants if grant.agent == facts.agent]
            count = leases.count_live(db, facts.agent, core.clock(), max(caps, default=0))
            attempt.facts = replace(facts, competing_leases=count)
        else:
            renewed = _own_lease(db, enclave)
            renewed.require_live(core.clock())
            attempt.facts = _since(renewed.facts, facts)
        return renewed, attempt.facts, leases.grants_for(core, db, attempt.facts)

    async def _versions(self, facts: Facts, job: str | None) -> dict[str, int]:
        versions = {}
        for name in facts.secrets:
            if (version := await self._secrets.version(facts.agent, name, job)) is None:
                raise _unset(facts.agent, name)
            versions[name] = version
        return versions

    def _admit(
        self,
        db: Queries,
        attempt: _Attempt,
        enclave: VerifiedEnclave,
        facts: Facts,
        versions: Mapping[str, int],
    ) -> dict[str, object]:
        """The decision that counts: one transaction with the nonce, the lease and the record."""
        core, now = self._core, round(self._core.clock(), 3)
        attempt.challenge.burn(db, now)
        renewed, facts, grants = self._judge(db, attempt, enclave, facts)
        lease = Lease(
            id=renewed.id if renewed else os.urandom(16).hex(),
            key=enclave.key,
            job=enclave.wish.job,
            facts=facts,
            started=renewed.started if renewed else now,
            renewed=now,
            expires=round(now + min(grant.lifetime for grant in grants), 3),
            held=renewed.held if renewed else {},
        )
        lease.attach(db, digest(attempt.challenge.session))
        seen = {"ppid": facts.ppid, "tcb_status": facts.tcb_status, "secrets": versions}
        self._record(db, attempt.caller, lease, "renew" if renewed else "attest", seen)
        terms = {
            "id": lease.id,
            "agent": facts.agent,
            "measurement": facts.measurement,
            "nonce": attempt.challenge.nonce,
            "iat": now,
            "exp": lease.expires,
            "renew": min(grant.renew for grant in grants),
        }
        statement = statements.sign(statements.LEASE, terms, core.statement_key)
        token, _ = results.mint(core, db, lease, self._issuer, BROKER_AUDIENCE)
        return {"token": token, kbs.EXTENSION: {"lease": statement, "secrets": versions}}

    def _turn_away(self, db: Queries, attempt: _Attempt, failure: Exception) -> None:
        core, enclave, peer = self._core, attempt.enclave, attempt.caller.peer
        try:
            attempt.challenge.burn(db, core.clock())
        except Refused:
            enclave = None  # it lost a race for its nonce: a copy, which anyone could have sent
        if not isinstance(failure, Refused):
            return
        if enclave is None:
            self._strangers.note(db, "attest", peer, failure)
            return
        facts, wish = attempt.facts or enclave.facts, enclave.wish
        asked = {"peer": peer, "lease": wish.lease, "job": wish.job}
        details = {**asked, "policy": core.settings(db).policy_version, "facts": facts}
        action = "renew" if wish.lease else "attest"
        core.record(db, f"agent:{facts.agent}", action, details, failure)
        if wish.lease:
            try:
                _own_lease(db, enclave).end(db, core.clock(), failure.code, failure.cause)
            except Refused:
                return  # not its lease to lose

    async def resource(self, caller: Caller, agent: str, name: str) -> dict[str, str]:
        def entitled(db: Queries, lease: Lease, _grants: list[Grant]) -> Lease:
            if agent != lease.facts.agent or name not in lease.facts.secrets:
                raise Refused(
                    "secret-not-granted",
                    "The lease does not cover this secret.",
                    "List it under [[secrets]] in the manifest.",
                )
            return lease

        def note(db: Queries, lease: Lease, grants: list[Grant]) -> None:
            # The same version, to the same key, is the same release.
            if secret and entitled(db, lease, grants).held.get(name) != secret.version:
                lease.held[name] = secret.version
                lease.save(db)
                self._record(db, caller, lease, "release", {"secrets": {name: secret.version}})

        lease = await self._as_holder(caller, "release", entitled, writing=False)
        if (secret := await self._secrets.read(agent, name, lease.job)) is None:
            raise _unset(agent, name)
        await self._as_holder(caller, "release", note)  # durable before the secret leaves
        return jwe.encrypt(secret.value, from_jwk(lease.key))

    async def token(self, caller: Caller, audience: str) -> str:
        def issue(db: Queries, lease: Lease, grants: list[Grant]) -> str:
            if not any(audience in grant.audiences for grant in grants):
                raise Refused(
                    "audience-not-granted",
                    f"No grant lets this agent have a token for {audience}.",
                    "Add it to the grant's audiences.",
                )
            token, token_id = results.mint(self._core, db, lease, self._issuer, audience)
            self._record(db, caller, lease, "token", {"audience": audience, "jti": token_id})
            return token

        return await self._as_holder(caller, "token", issue)

    async def finish(self, caller: Caller) -> None:
        """Give a lease back, so that it no longer counts towards max_leases."""

        def end(db: Queries, lease: Lease, _grants: list[Grant]) -> None:
            lease.end(db, self._core.clock(), "lease-finished", "The agent gave the lease back.")
            self._record(db, caller, lease, "finish", {})

        await self._as_holder(caller, "finish", end)

    async def standing(self, lease_id: str) -> dict[str, object]:
        try:
            await self._core.store.read(
                lambda db: leases.require_standing(self._core, db, leases.lease_by_id(db, lease_id))
            )
        except Refused as refusal:
            return {"live": False, "code": refusal.code, "detail": refusal.cause}
        return {"live": True, "code": "live", "detail": "The lease is current."}

    async def _as_holder(
        self,
        caller: Caller,
        action: str,
        work: Callable[[Queries, Lease, list[Grant]], T],
        *,
        writing: bool = True,
    ) -> T:
        """Do `work` for the holder of a lease in good standing, and audit any refusal."""
        core = self._core
        found: list[Lease] = []

        def checked(db: Queries) -> T:
            found.append(lease := self._lease_of(db, caller))
            return work(db, lease, leases.require_standing(core, db, lease))

        try:
            return await (core.store.write if writing else core.store.read)(checked)
        except Refused as error:
            refusal = error
            if found and not found[0].ended:
                await core.store.write(
                    lambda db: self._record(db, caller, found[0], action, {}, refusal)
                )
            else:
                await self._strangers.write(action, caller.peer, refusal)
            raise

    def _lease_of(self, db: Queries, caller: Caller) -> Lease:
        try:
            return leases.lease_by_session(db, digest(caller.session))
        except Refused:
            if not caller.bearer:
                raise
        lease_id = results.lease_of_token(self._core, db, caller.bearer, self._issuer)
        return leases.lease_by_id(db, lease_id)

    def _record(
        self,
        db: Queries,
        caller: Caller,
        lease: Lease,
        action: str,
        details: Mapping[str, object],
        refusal: Refused | None = None,
    ) -> None:
        facts = lease.facts
        about = {
            "peer": caller.peer,
            "lease": lease.id,
            "job": lease.job,
            "measurement": facts.measurement,
            "host": facts.host,
            "policy": self._core.settings(db).policy_version,
        }
        self._core.record(db, f"agent:{facts.agent}", action, {**about, **details}, refusal)


def _own_lease(db: Queries, enclave: VerifiedEnclave) -> Lease:
    """The lease that an enclave wants renewed, if it began with this key, code and request."""
    lease, facts = leases.lease_by_id(db, enclave.wish.lease or ""), enclave.facts
    began = (lease.key, lease.job, lease.facts.agent, lease.facts.measurement, lease.facts.ppid)
    if began != (enclave.key, enclave.wish.job, facts.agent, facts.measurement, facts.ppid):
        raise Refused("not-lease-holder", "The lease belongs to another key, enclave or job.")
    return lease


def _since(before: Facts, now: Facts) -> Facts:
    """The facts of a renewal, with what has changed on the host since the last."""
    if before.host not in (None, now.host):
        raise Refused("host-changed", f"The lease needs a quote from the TPM of {before.host}.")
    tpm = now.tpm
    if before.tpm and tpm:
        changed = [index for index, old in before.tpm.pcrs.items() if tpm.pcrs.get(index) != old]
        tpm = replace(tpm, changed_pcrs=tuple(changed))
    return replace(now, tpm=tpm, competing_leases=before.competing_leases)


def _unset(agent: str, name: str) -> Refused:
    return Refused(
        "secret-not-set",
        f"The secret {agent}/{name} has no value.",
        f"Give it one with `enclave broker secret set {agent}/{name}`.",
    )
