"""What a lease entitles its holder to. The lease is judged again at every use."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from attest.broker.core import Core
from attest.broker.leases import relaying, results
from attest.broker.leases.standing import check_standing, once_rated, reload, require_standing
from attest.broker.secrets import sources
from attest.broker.secrets.sources import SecretSource, SecretValue
from attest.broker.store.encryption import digest
from attest.broker.store.leases import Lease, lease_by_id, lease_by_session
from attest.broker.store.schema import Queries
from attest.errors import Refused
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
                sources.require_source(core, db, source)
            secret = fetched or sources.stored_value(core, db, agent, name)
            # The same version, to the same key, is the same release.
            if lease.held.get(name) != secret.version:
                lease.hold(db, name, secret.version)
                record(core, db, caller, lease, "release", {"secrets": {name: secret.version}})
            return secret

        async with self._holding(caller, "release") as seen:
            fetched = None
            if not sources.are_stored(core, self._secrets):
                await once_rated(core, seen, core.store.read, lambda db: judge(db, seen))
                source = (await core.store.read(core.settings)).vault
                if (fetched := await self._secrets.read(agent, name, seen.job)) is None:
                    raise sources.unset(agent, name)
            # The record is durable before the secret leaves.
            secret = await once_rated(core, seen, core.store.write, release)
        return jwe.encrypt(secret.value, from_jwk(seen.key))

    async def relay_token(self, caller: Caller, name: str) -> dict[str, str]:
        """What a lease holds in place of a relayed secret."""
        core = self._core

        def issue(db: Queries) -> str:
            lease = reload(db, seen)
            self._lease_of(db, caller)  # a delayed request must not replace its retry's token
            grants = require_standing(core, db, lease)
            placeholder = relaying.issue_placeholder(db, lease, grants, name)
            record(core, db, caller, lease, "relay-token", {"secret": name})
            return placeholder

        async with self._holding(caller, "relay-token") as seen:
            token = await once_rated(core, seen, core.store.write, issue)
        return jwe.encrypt(token.encode(), from_jwk(seen.key))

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
        except Refused as error:
            failure = error
            await core.store.write(lambda db: record(core, db, caller, lease, action, {}, failure))
            raise

    def _lease_of(self, db: Queries, caller: Caller) -> Lease:
        try:
            return lease_by_session(db, digest(caller.session))
        except Refused:
            if not caller.bearer:
                raise
        lease_id = results.lease_of_token(self._core, db, caller.bearer)
        return lease_by_id(db, lease_id)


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
