"""The policy's versions, and trying one out."""

import msgspec

from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.audit import Entry
from attest.broker.core import digest
from attest.broker.hosts import require_nothing_revoked, require_unrevoked
from attest.broker.leases import lease_by_id
from attest.broker.store import Queries, mark_changed
from attest.documents import number
from attest.errors import BadInput, Refused
from attest.policy import Decision, Facts, Finding, Grant, decide, edit, parse_policy
from attest.policy.keys import NAME
from attest.policy.relaying import exposed_by, relayed_secrets

_ORDINAL = number(1, 2**62)


class PolicyVersion(msgspec.Struct, frozen=True):
    version: int
    author: str
    created: float


class Allowed(msgspec.Struct, frozen=True):
    version: int
    grant: Grant
    replaced: list[Grant]


class PolicyAdmin(AdminBase):
    @changes
    async def allow(self, grant: Grant, *, only: bool = False) -> Allowed:
        """Add a grant, in place of any for the same code or, with `only`, for the same agent."""
        grant = edit.checked(grant)

        def superseded(old: Grant) -> bool:
            return old.agent == grant.agent and (only or _code(old) == _code(grant))

        def add(db: Queries) -> Allowed:
            for measurement in grant.measurements or ():
                require_unrevoked(db, "measurement", measurement)
            now = self.core.settings(db)
            if names := exposed_by(grant, relayed_secrets(now.policy.grants)):
                raise Refused(
                    "secret-relayed",
                    f"This would release {grant.agent}/{names[0]}, which the policy relays.",
                    "Give it `relay` in the manifest. To release it after all, first take the "
                    "relay out with `enclave broker policy set`.",
                )
            replaced = [old for old in now.policy.grants if superseded(old)]
            if replaced == [grant]:
                return Allowed(now.policy_version, grant, [])
            text = edit.with_grant(now.policy_text, now.policy, grant, superseded)
            return Allowed(self._publish(db, text, "allow", grant=grant), grant, replaced)

        return await self.core.store.write(add)

    @changes
    async def set_policy(self, text: str) -> int:
        """Replace the whole policy, and return its version."""
        return await self.core.store.write(lambda db: self._publish(db, text, "set-policy"))

    @reads
    async def policy(self, version: int | None = None) -> str:
        """The text of one version, by default the one in force."""

        def read(db: Queries) -> str:
            if version is None:
                return self.core.settings(db).policy_text
            wanted = checked(_ORDINAL, version, "version")
            if row := db.one("SELECT content FROM policies WHERE version = ?", wanted):
                return str(row[0])
            raise BadInput(
                f"There is no version {version}.", "See `enclave broker policy history`."
            )

        return await self.core.store.read(read)

    @reads
    async def policy_history(self) -> list[PolicyVersion]:
        rows = await self.core.store.read(
            lambda db: db.all("SELECT version, author, created FROM policies ORDER BY version")
        )
        return [PolicyVersion(*row) for row in rows]

    @reads
    async def explain(
        self, *, lease: str | None = None, record: int | None = None, policy: str | None = None
    ) -> tuple[Facts, Decision]:
        """Decide again, changing nothing: on a lease's facts, a refusal's, or the last refusal's.

        `policy` is a text to try in place of the one in force.
        """

        def work(db: Queries) -> tuple[Facts, Decision]:
            if lease is None:
                facts = _refused_facts(db, record)
            else:
                facts = lease_by_id(db, checked(NAME, lease, "lease")).facts
            rules = self.core.settings(db).policy if policy is None else parse_policy(policy)
            decision = decide(rules, facts, self.core.now())
            try:
                require_nothing_revoked(db, facts)
            except Refused as revoked:
                refusal = Finding("revoked", False, revoked.cause, revoked.code, revoked.remedy)
                decision = Decision(decision.grants, refusal)
            return facts, decision

        return await self.core.store.read(work)

    def _publish(self, db: Queries, text: str, action: str, **details: object) -> int:
        parse_policy(text)
        version = self.core.settings(db).policy_version + 1
        row = (version, text, self._actor, self.core.clock())
        db.run("INSERT INTO policies VALUES (?, ?, ?, ?)", *row)
        mark_changed(db)
        self._record(db, action, policy=version, sha256=digest(text), **details)
        return version


def _code(grant: Grant) -> tuple[object, ...]:
    return grant.measurements, grant.mrsigner, grant.product


def _refused_facts(db: Queries, record: int | None) -> Facts:
    first, last = (0, 2**62) if record is None else [checked(_ORDINAL, record, "record")] * 2
    row = db.one(
        "SELECT number, record, hash FROM audit WHERE number BETWEEN ? AND ? AND record LIKE ? "
        "ORDER BY number DESC LIMIT 1",
        first,
        last,
        '%,"facts":{"agent":%',  # inside a JSON string, these quotes would be escaped
    )
    if row is None:
        raise BadInput(
            "The audit log has no such refusal of a genuine enclave.",
            "Run the agent once, or name a running one with --lease.",
        )
    return msgspec.convert(Entry(*row).fields["details"]["facts"], Facts, str_keys=True)
