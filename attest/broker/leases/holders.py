"""What a lease entitles its holder to. The lease is judged again at every use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from attest.base.net.relayed import RelayRule, new_token
from attest.broker.core import Core
from attest.broker.leases import relaying, results
from attest.broker.secrets import SecretSource, are_stored, require_source, stored_value, unset
from attest.broker.store.encryption import digest
from attest.broker.store.leases import Lease, lease_by_id, lease_by_session
from attest.broker.store.orders import find_order
from attest.broker.store.relay import put_token
from attest.broker.store.revocations import require_nothing_revoked
from attest.broker.store.schema import Queries, T
from attest.broker.store.secrets import SecretValue
from attest.errors import Refused
from attest.policy import Facts
from attest.policy.model import Grant
from attest.wire import jwe
from attest.wire.keys import from_jwk


class Caller(NamedTuple):
    """A request's address and credentials, none of which has been checked."""

    peer: str
    session: str = ""
    bearer: str = ""


class Holders:
    """Serves the requests that need a lease."""

    def __init__(self, core: Core, secrets: SecretSource, issuer: str) -> None:
        self._core, self._secrets, self._issuer = core, secrets, issuer

    async def resource(self, caller: Caller, agent: str, name: str) -> dict[str, str]:
        core = self._core

        def judge(db: Queries, lease: Lease) -> None:
            require_standing(core, db, lease)
            if agent != lease.facts.agent or name not in lease.facts.secrets:
                raise Refused(
                    "secret-not-granted",
                    "The lease does not cover this secret.",
                    "List it under [[secrets]] in the manifest.",
                )
            relaying.require_releasable(core, db, agent, name)

        def release(db: Queries) -> SecretValue:
            judge(db, lease := reload(db, seen))  # another source may have taken seconds
            if fetched:
                require_source(core, db, source)
            secret = fetched or stored_value(core, db, agent, name)
            # The same version, to the same key, is the same release.
            if lease.held.get(name) != secret.version:
                lease.hold(db, name, secret.version)
                record(core, db, caller, lease, "release", {"secrets": {name: secret.version}})
            return secret

        async with self._holding(caller, "release") as seen:
            fetched = None
            if not are_stored(core, self._secrets):
                await once_rated(core, seen, core.store.read, lambda db: judge(db, seen))
                source = (await core.store.read(core.settings)).vault
                if (fetched := await self._secrets.read(agent, name, seen.job)) is None:
                    raise unset(agent, name)
            # The record is durable before the secret leaves.
            secret = await once_rated(core, seen, core.store.write, release)
        return jwe.encrypt(secret.value, from_jwk(seen.key))

    async def relay_token(self, caller: Caller, name: str) -> dict[str, str]:
        """What a lease holds in place of a relayed secret."""
        core, token = self._core, new_token()

        def issue(db: Queries) -> RelayRule:
            lease = reload(db, seen)
            self._lease_of(db, caller)  # a delayed request must not replace its retry's token
            rules = relaying.rules_for(lease, require_standing(core, db, lease), name)
            relaying.require_no_budget_escaped(db, lease, name)
            put_token(db, lease.id, name, digest(token))  # which replaces the lease's last one
            record(core, db, caller, lease, "relay-token", {"secret": name})
            return rules[0]

        async with self._holding(caller, "relay-token") as seen:
            rule = await once_rated(core, seen, core.store.write, issue)
            placeholder = await self._placeholder(token, rule, seen, name)
        return jwe.encrypt(placeholder.encode(), from_jwk(seen.key))

    async def _placeholder(self, token: str, rule: RelayRule, lease: Lease, name: str) -> str:
        if rule.kind == "key":
            return token
        from attest.relay.credentials import kind_for  # most brokers never load the relay

        agent = lease.facts.agent
        if (secret := await self._secrets.read(agent, name, lease.job)) is None:
            raise unset(agent, name)
        make = kind_for(rule).placeholder  # it may load a library, or make an RSA key
        return await asyncio.to_thread(make, token, rule, f"{agent}/{name}", secret.value)

    async def token(self, caller: Caller, audience: str) -> str:
        core = self._core

        def issue(db: Queries) -> str:
            lease = reload(db, seen)
            grants = require_standing(core, db, lease)
            if not any(audience in grant.audiences for grant in grants):
                raise Refused(
                    "audience-not-granted",
                    f"No grant lets this agent have a token for {audience}.",
                    "Add it to the grant's audiences.",
                )
            token, token_id = results.mint(core, db, lease, self._issuer, audience)
            record(core, db, caller, lease, "token", {"audience": audience, "jti": token_id})
            return token

        async with self._holding(caller, "token") as seen:
            return await once_rated(core, seen, core.store.write, issue)

    async def finish(self, caller: Caller) -> None:
        """Give back the lease of a run that could not start."""
        core = self._core

        def end(db: Queries) -> None:
            lease = lease_by_id(db, seen.id)
            lease.end(db, core.lease_time(db), "lease-finished", "The agent gave the lease back.")
            record(core, db, caller, lease, "finish", {})

        async with self._holding(caller, "finish") as seen:
            await core.store.write(end)

    async def standing(self, lease_id: str) -> dict[str, object]:
        """Whether a lease is live. If it is, `now` is the lease time, for the runner's watch."""
        core = self._core
        try:
            lease = await core.store.read(lambda db: lease_by_id(db, lease_id))
            await check_standing(core, lease)
        except Refused as refusal:
            return {"live": False, "code": refusal.code, "detail": refusal.cause}
        now = round(await core.store.read(core.lease_time), 3)
        return {"live": True, "code": "live", "detail": "The lease is current.", "now": now}

    @asynccontextmanager
    async def _holding(self, caller: Caller, action: str) -> AsyncIterator[Lease]:
        """Yield the caller's live lease, and audit any refusal."""
        core = self._core

        def live_lease(db: Queries) -> Lease:
            lease = self._lease_of(db, caller)
            lease.require_live(core.lease_time(db))
            return lease

        async with core.refusals.auditing(action, caller.peer):
            lease = await core.store.read(live_lease)
        try:
            yield lease
        except Refused as refusal:
            await record_refusal(core, caller, lease, action, refusal)
            raise

    def _lease_of(self, db: Queries, caller: Caller) -> Lease:
        try:
            return lease_by_session(db, digest(caller.session))
        except Refused:
            if not caller.bearer:
                raise
        lease_id = results.lease_of_token(self._core, db, caller.bearer)
        return lease_by_id(db, lease_id)


def grants_for(core: Core, db: Queries, facts: Facts) -> list[Grant]:
    """The grants that hold for these facts now, or else a refusal."""
    require_nothing_revoked(db, facts)
    if facts.job and (order := find_order(db, facts.job)):
        order.require_in_force(facts, core.clock())
    return core.settings(db).decider.require(facts, core.now())


def require_standing(core: Core, db: Queries, lease: Lease) -> list[Grant]:
    """Judge a lease again at each use, so that a change of policy does not wait for a renewal."""
    lease.require_live(core.lease_time(db))
    return grants_for(core, db, lease.facts)


async def rate_again(core: Core, lease: Lease) -> None:
    """Bring the lease's facts up to today's collateral, or refuse a platform that it revokes."""
    rating = await core.platforms.rate(lease.facts.tee, lease.platform, core.now())
    lease.facts = rating.applied_to(lease.facts)


class _Unrated(Exception):
    pass


async def once_rated(
    core: Core,
    lease: Lease,
    transact: Callable[[Callable[[Queries], T]], Awaitable[T]],
    work: Callable[[Queries], T],
) -> T:
    """`rate_again` and then `transact(work)`, which nearly always fit in the one transaction."""

    def both(db: Queries) -> T:
        rating = core.platforms.rate_at_once(db, lease.facts.tee, lease.platform, core.now())
        if rating is None:
            raise _Unrated
        lease.facts = rating.applied_to(lease.facts)
        return work(db)

    with suppress(_Unrated):
        return await transact(both)
    await rate_again(core, lease)
    return await transact(work)


def reload(db: Queries, rated: Lease, find: Callable[[Queries, str], Lease] = lease_by_id) -> Lease:
    """The lease as this transaction finds it, with the rating that it was just given."""
    lease = find(db, rated.id)
    if lease.renewed == rated.renewed:  # or else a renewal has rated it since
        lease.facts = rated.facts
    return lease


async def check_standing(core: Core, lease: Lease) -> None:
    """As `require_standing`, outside a transaction and under today's collateral."""
    lease.require_live(await core.store.read(core.lease_time))
    await once_rated(core, lease, core.store.read, lambda db: require_standing(core, db, lease))


def record(
    core: Core,
    db: Queries,
    caller: Caller,
    lease: Lease,
    action: str,
    details: Mapping[str, object],
    refusal: Refused | None = None,
) -> None:
    """Audit an action, or its refusal, under the lease's agent."""
    facts = lease.facts
    about = {
        "peer": caller.peer,
        "lease": lease.id,
        "job": lease.job,
        "measurement": facts.measurement,
        "host": facts.host,
        "policy": core.settings(db).policy_version,
    }
    core.record(db, f"agent:{facts.agent}", action, {**about, **details}, refusal)


async def record_refusal(core: Core, by: Caller, lease: Lease, action: str, why: Refused) -> None:
    """As `record`, in a transaction of its own, since the refusal has undone the action's."""
    await core.store.write(lambda db: record(core, db, by, lease, action, {}, why))
