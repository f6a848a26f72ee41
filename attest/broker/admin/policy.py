"""The policy's versions, and trying one out."""

from asyncio import to_thread
from functools import partial

import msgspec
from msgspec.structs import replace

from attest.base.documents import number
from attest.broker.admin.base import AdminBase, changes, checked, reads, reads_store
from attest.broker.store.access import PolicyVersion, add_policy, policy_text, policy_versions
from attest.broker.store.audit import last_entry_with_facts
from attest.broker.store.encryption import digest
from attest.broker.store.leases import lease_by_id, leases_live_after
from attest.broker.store.revocations import require_nothing_revoked, require_unrevoked
from attest.broker.store.schema import Queries, put_setting, setting
from attest.errors import BadInput, Refused, Unavailable
from attest.evidence.shapes import NAME
from attest.policy import Decision, Facts, Finding, Grant, Policy, decide, edit, parse_policy
from attest.policy.carry import carry_over, read_restrictions, stated_by
from attest.policy.relaying import budget_refusal, exposed_by, relayed_secrets, require_budgets
from attest.tees import tee_named

_ORDINAL = number(1, 2**62)
_EDIT_ATTEMPTS = 50
_LAST_EDIT = "policy-edit"  # a setting: the latest version that was set, its base and its author


class Allowed(msgspec.Struct, frozen=True):
    """What `allow` did, or would do."""

    version: int
    grant: Grant  # as it stands in the policy
    replaced: list[Grant]
    carried: list[str] = []  # the restrictions that it took from the agent's earlier grants
    refuses: dict[str, str] = {}  # why each running lease that it stops is refused


class PolicyAdmin(AdminBase):
    """Reading, changing and trying out the policy."""

    @changes
    async def allow(
        self, grant: Grant, *, only: bool = False, override: list[str] | None = None
    ) -> Allowed:
        """Add a grant, in place of any for the same code or, with `only`, for the same agent.

        It takes on the restrictions of the agent's earlier grants, but for those named in
        `override`: by default, those for which `grant` has a value of its own.
        """

        def publish(db: Queries) -> int | None:
            if self.core.settings(db).policy_version != allowed.version:
                return None  # another change came first, so the edit is made again
            for measurement in allowed.grant.measurements or ():  # a revocation makes no version
                require_unrevoked(db, "measurement", measurement)
            return self._publish(db, text, "allow", grant=allowed.grant, carried=allowed.carried)

        # Calls in this process take turns. Only another process can force a second attempt.
        async with self.core.policy_edit:
            for _ in range(_EDIT_ATTEMPTS):
                allowed, text = await self._plan(grant, only, override)
                if not self.core.identity.simulated and (refusal := budget_refusal(allowed.grant)):
                    raise refusal
                if not text:
                    return allowed
                if version := await self.core.store.write(publish):
                    return replace(allowed, version=version)
        raise Unavailable("Others kept changing the policy, so nothing was allowed.", "Try again.")

    @reads
    async def preview_allow(
        self, grant: Grant, *, only: bool = False, override: list[str] | None = None
    ) -> Allowed:
        """What `allow` would make of a grant, even of one that lacks a budget."""
        return (await self._plan(grant, only, override))[0]

    @changes
    async def set_policy(self, text: str, *, based_on: int | None = None) -> int:
        """Replace the whole policy, and return its version.

        With `based_on`, the version that was edited, refuse to undo a change made since then.
        """
        self._vetted(text)

        def put(db: Queries) -> int:
            self._require_no_change_since(db, based_on)
            version = self._publish(db, text, "set-policy")
            put_setting(db, _LAST_EDIT, f"{version} {based_on} {self._actor}")
            return version

        return await self.core.store.write(put)

    @reads
    async def check_policy(self, text: str, *, based_on: int | None = None) -> dict[str, str]:
        """Refuse what `set_policy` would. Return why each running lease would be refused."""
        policy = self._vetted(text)
        await self.core.store.read(lambda db: self._require_no_change_since(db, based_on))
        return await self.core.store.read(lambda db: self._leases_refused(db, policy))

    @reads_store
    def policy(self, db: Queries, version: int | None = None) -> str:
        """The text of one version, by default the one in force."""
        if version is None:
            return self.core.settings(db).policy_text
        return policy_text(db, checked(_ORDINAL, version, "version"))

    @reads_store
    def policy_history(self, db: Queries) -> list[PolicyVersion]:
        """Who set each version, and when."""
        return policy_versions(db)

    @reads_store
    def explain(
        self,
        db: Queries,
        *,
        lease: str | None = None,
        record: int | None = None,
        policy: str | None = None,
    ) -> tuple[Facts, Decision]:
        """Decide again, changing nothing: on a lease's facts, a refusal's, or the last refusal's.

        `policy` is a text to try in place of the one in force.
        """
        if lease is None:
            facts = _refused_facts(db, record)
        else:
            facts = lease_by_id(db, checked(NAME, lease, "lease")).facts
        settings = self.core.settings(db)
        rules = settings.policy if policy is None else parse_policy(policy)
        decision = decide(rules, facts, self.core.now(), settings.decider.confirmed)
        try:
            require_nothing_revoked(db, facts)
        except Refused as revoked:
            refusal = Finding("revoked", False, revoked.cause, revoked.code, revoked.remedy)
            decision = Decision(decision.grants, refusal)
        return facts, decision

    async def _plan(
        self, asked: Grant, only: bool, override: list[str] | None
    ) -> tuple[Allowed, str]:
        """The outcome, and the policy's new text if it changes."""
        asked, read = edit.checked(asked), self.core.store.read
        now = await read(self.core.settings)
        for measurement in asked.measurements or ():
            await read(partial(require_unrevoked, kind="measurement", subject=measurement))
        if names := exposed_by(asked, relayed_secrets(now.policy.grants)):
            raise Refused(
                "secret-relayed",
                f"This would release {asked.agent}/{names[0]}, which the policy relays.",
                "Give it `relay` in the manifest. To release it after all, first take the "
                "relay out with `enclave broker policy set`.",
            )
        earlier = [old for old in now.policy.grants if old.agent == asked.agent]
        overridden = stated_by(asked) if override is None else read_restrictions(override)
        grant, carried = carry_over(asked, earlier, overridden, self.core.now())

        def superseded(old: Grant) -> bool:
            return old.agent == grant.agent and (only or _same_code(old, grant))

        replaced = [old for old in earlier if superseded(old)]
        if replaced == [grant]:
            return Allowed(now.policy_version, grant, [], carried), ""
        # A large policy takes seconds, which would hold up every request and transaction.
        text = await to_thread(edit.with_grant, now.policy_text, now.policy, grant, superseded)
        policy = await to_thread(parse_policy, text)
        refuses = await read(lambda db: self._leases_refused(db, policy))
        return Allowed(now.policy_version, grant, replaced, carried, refuses), text

    def _vetted(self, text: str) -> Policy:
        policy = parse_policy(text)
        if not self.core.identity.simulated:
            require_budgets(policy.grants)
        return policy

    def _require_no_change_since(self, db: Queries, based_on: int | None) -> None:
        current = self.core.settings(db).policy_version
        # The caller's own edit of that version is no conflict, so that a file can be set again.
        own_edit = setting(db, _LAST_EDIT) == f"{current} {based_on} {self._actor}"
        if based_on not in (None, current) and not own_edit:
            raise Refused(
                "policy-changed",
                f"This is an edit of policy version {based_on}, but version {current} is in force. "
                "Setting it would undo the changes in between.",
                "Make the edit again in a fresh `enclave broker policy show`. "
                "To undo those changes, delete the file's line that names the version.",
            )

    def _leases_refused(self, db: Queries, policy: Policy) -> dict[str, str]:
        """Those that the policy in force admits, and `policy` would not."""
        in_force, at = self.core.settings(db).decider, self.core.now()
        return {
            lease.id: refusal.detail
            for lease in leases_live_after(db, self.core.lease_time(db))
            if (refusal := decide(policy, lease.facts, at, in_force.confirmed).refusal)
            and not in_force.decide(lease.facts, at).refusal
        }

    def _publish(self, db: Queries, text: str, action: str, **details: object) -> int:
        version = self.core.settings(db).policy_version + 1
        add_policy(db, version, text, self._actor, self.core.clock())
        self._record(db, action, policy=version, sha256=digest(text), **details)
        return version


def _same_code(old: Grant, new: Grant) -> bool:
    if (old.tee, old.measurements) != (new.tee, new.measurements):
        return False
    if not tee_named(new.tee).verifier.overlap(old.terms, new.terms):
        return False
    same_signer = (old.mrsigner, old.product, old.terms) == (new.mrsigner, new.product, new.terms)
    return new.measurements is not None or same_signer


def _refused_facts(db: Queries, record: int | None) -> Facts:
    first, last = (0, 2**62) if record is None else [checked(_ORDINAL, record, "record")] * 2
    if (entry := last_entry_with_facts(db, first, last)) is None:
        raise BadInput(
            "The audit log has no such refusal of a genuine enclave.",
            "Run the agent once, or name a running one with --lease.",
        )
    return msgspec.convert(entry.fields["details"]["facts"], Facts, str_keys=True)
