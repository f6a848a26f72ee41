"""Confirming SGX platforms."""

from collections import defaultdict
from typing import Literal

import msgspec

from attest.broker.admin.base import AdminBase, changes, checked, checked_reason, reads
from attest.broker.leases.records import leases_live_after
from attest.broker.store.hosts import find_hosts, require_unrevoked
from attest.broker.store.schema import Queries, mark_changed
from attest.errors import BadInput
from attest.policy.keys import MAX_ITEMS, PPID

# "named" is in a grant's `ppids`, "waiting" has shown a quote, and "claimed" is a host's word.
State = Literal["revoked", "confirmed", "named", "waiting", "claimed"]


class Sighting(msgspec.Struct, frozen=True):
    """A genuine quote from a platform, and the enrolled host whose TPM answered beside it."""

    agent: str
    host: str | None
    seen: float


class PlatformStatus(msgspec.Struct, frozen=True, kw_only=True):
    """All that the broker knows of one SGX platform."""

    ppid: str
    state: State
    why: str  # the owner's remark on confirming it
    quoted: Sighting | None  # by a live lease, or else by the run that waits
    claimed_by: list[str]  # the hosts that enrolled with this PPID


class PlatformAdmin(AdminBase):
    """Which platforms a hardware broker admits, where a grant names none."""

    @reads
    async def platforms(self) -> list[PlatformStatus]:
        """Every platform that the owner, a host or a quote has named."""
        return await self.core.store.read(self._platform_statuses)

    @changes
    async def confirm_platforms(self, ppids: list[str], why: str = "") -> None:
        """Admit these platforms, whether or not they have been seen yet."""
        ppids, why = self._checked_ppids(ppids), checked_reason(why)

        def confirm(db: Queries) -> None:
            for ppid in ppids:
                require_unrevoked(db, "platform", ppid)
                db.run(
                    "INSERT INTO confirmed_platforms VALUES (?, ?) "
                    "ON CONFLICT (ppid) DO UPDATE SET why = excluded.why",
                    *(ppid, why),
                )
            mark_changed(db)
            self._record(db, "confirm-platforms", ppids=ppids, why=why)

        await self.core.store.write(confirm)

    @changes
    async def remove_platforms(self, ppids: list[str]) -> None:
        """Take a confirmation back, or strike a platform from those that wait."""
        ppids = self._checked_ppids(ppids)

        def remove(db: Queries) -> None:
            named = self._named_platforms(db)
            for ppid in ppids:
                if ppid in named:
                    raise BadInput(
                        f"A grant names {ppid} in its `ppids`, and would still admit it.",
                        f"Change the policy, or run `enclave broker revoke --platform {ppid}`.",
                    )
                confirmed = db.run("DELETE FROM confirmed_platforms WHERE ppid = ?", ppid)
                waiting = db.run("DELETE FROM waiting_platforms WHERE ppid = ?", ppid)
                if not (confirmed or waiting):
                    raise BadInput(
                        f"{ppid} is neither confirmed nor waiting.",
                        "See `enclave broker platforms list`.",
                    )
            mark_changed(db)
            self._record(db, "remove-platforms", ppids=ppids)

        await self.core.store.write(remove)

    def _checked_ppids(self, ppids: list[str]) -> list[str]:
        if self.core.identity.simulated:
            raise BadInput(
                "A simulated broker admits every platform that it has made up.",
                "To narrow that, use `allow --ppid` or `revoke --platform`.",
            )
        if not 0 < len(ppids) <= MAX_ITEMS:
            raise BadInput(f"Name 1 to {MAX_ITEMS:,} platforms at a time.")
        return list(dict.fromkeys(checked(PPID, ppid, "ppid") for ppid in ppids))

    def _named_platforms(self, db: Queries) -> set[str]:
        grants = self.core.settings(db).policy.grants
        return {ppid for grant in grants for ppid in grant.ppids or ()}

    def _platform_statuses(self, db: Queries) -> list[PlatformStatus]:
        confirmed: dict[str, str] = dict(db.all("SELECT ppid, why FROM confirmed_platforms"))
        quoted = {row[0]: Sighting(*row[1:]) for row in db.all("SELECT * FROM waiting_platforms")}
        for lease in leases_live_after(db, self.core.lease_time(db)):
            quoted[lease.facts.ppid] = Sighting(lease.facts.agent, lease.facts.host, lease.renewed)
        claims = defaultdict(list)
        for host in find_hosts(db):
            if host.ppid:
                claims[host.ppid].append(host.name)
        revoked = db.all("SELECT subject FROM revocations WHERE kind = 'platform'")
        # Each line overrides those above it.
        states: dict[str, State] = {
            **dict.fromkeys(claims, "claimed"),
            **dict.fromkeys(quoted, "waiting"),
            **dict.fromkeys(self._named_platforms(db), "named"),
            **dict.fromkeys(confirmed, "confirmed"),
            **{ppid: "revoked" for (ppid,) in revoked},
        }
        return [
            PlatformStatus(
                ppid=ppid,
                state=state,
                why=confirmed.get(ppid, ""),
                quoted=quoted.get(ppid),
                claimed_by=claims.get(ppid, []),
            )
            for ppid, state in sorted(states.items())
        ]
