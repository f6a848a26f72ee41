"""What the owner should hear of before it stops a run, or costs money."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec

from attest.broker.core import Core
from attest.broker.leases.holders import rate_again
from attest.broker.store.leases import leases_live_after
from attest.broker.store.orders import orders_in_use
from attest.broker.store.platforms import lowered_ratings
from attest.broker.store.schema import Queries
from attest.errors import Problem
from attest.policy import Facts
from attest.policy.relaying import unbudgeted
from attest.tees import tee_named

EXPIRY_NOTICE = timedelta(days=7)
REPEAT_EVERY = 86400.0  # seconds


class Notice(msgspec.Struct, frozen=True):
    """One warning. `code` is stable, for programs."""

    code: Literal[
        "tcb-grace", "collateral-expiring", "unconfirmed-platform", "no-budget", "service-expiring"
    ]
    text: str
    deadline: datetime | None = None


async def current_notices(core: Core) -> list[Notice]:
    """The warnings that hold under the policy and the collateral in force now."""
    settings, now = await core.store.read(core.settings), core.now()
    notices = []
    for facts in await _latest_facts(core):
        if ends := settings.decider.grace_deadline(facts, now):
            vendor = tee_named(facts.tee).verifier.vendor
            host = f" of {facts.host}" if facts.host else ""
            text = (
                f"{vendor} now rates the platform {facts.ppid}{host} {facts.tcb_status} "
                f"(advisories: {', '.join(facts.advisories or ()) or 'none'}). "
                f"Its grace for {facts.agent} ends at {_utc(ends)}, and so do its leases. "
                "Update the platform, or extend the grace with tcb_grace_until."
            )
            notices.append(Notice("tcb-grace", text, ends))
        refusal = settings.decider.decide(facts, now).refusal
        if refusal and refusal.code == "unconfirmed-platform":
            notices.append(Notice("unconfirmed-platform", f"{refusal.detail} {refusal.remedy}"))
    for held in await (await core.store.read(core.collateral)).held():
        if held.expires - now < EXPIRY_NOTICE:
            text = (
                f"The collateral for {held.family} lasts until {_utc(held.expires)}, and no run "
                "on those platforms outlasts it. Fetch or import a later edition."
            )
            notices.append(Notice("collateral-expiring", text, held.expires))
    for grant in () if core.identity.simulated else settings.policy.grants:
        for name in unbudgeted(grant):
            text = (
                f"A grant relays {grant.agent}/{name} with no budget and no waiver. "
                "Allow its bundle again with --max-requests, --max-bytes or --max-tokens."
            )
            notices.append(Notice("no-budget", text))
    notices += await core.store.read(lambda db: list(_expiring_services(core, db)))
    return list(dict.fromkeys(notices))


def _expiring_services(core: Core, db: Queries) -> Iterator[Notice]:
    """A running service stops when its order expires, or the last of its grants."""
    for order in orders_in_use(db, core.lease_time(db)):
        grants = [each for each in core.settings(db).policy.grants if each.agent == order.agent]
        ends = {f"order {order.id}": datetime.fromtimestamp(order.expires, UTC)}
        if grants and all(each.expires for each in grants):
            ends["last grant"] = max(each.expires for each in grants if each.expires)
        for what, end in ends.items():
            if end - core.now() < EXPIRY_NOTICE:
                text = f"{order.agent} stops at {_utc(end)}, when its {what} expires. Extend that."
                yield Notice("service-expiring", text, end)


async def _latest_facts(core: Core) -> list[Facts]:
    """The facts of live leases, and of past runs on platforms with a lowered rating."""
    found = await core.store.read(lowered_ratings)
    live = await core.store.read(lambda db: leases_live_after(db, core.lease_time(db)))
    distinct = {}  # thousands of leases may differ only in their jobs, which no warning depends on
    for lease in live:
        facts = msgspec.structs.replace(lease.facts, job=None, competing_leases=None)
        distinct[lease.platform, msgspec.json.encode(facts)] = lease
    for lease in distinct.values():
        with suppress(Problem):  # it is refused already, or its collateral has its own notice
            await rate_again(core, lease)
            found.append(lease.facts)
    return found


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


class Announcer:
    """Logs and audits each warning when it first holds, and then once a day."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._said: dict[Notice, float] = {}

    async def announce(self) -> None:
        """Call this every minute or so."""
        core, now = self._core, self._core.clock()
        self._said = {said: at for said, at in self._said.items() if abs(now - at) < REPEAT_EVERY}
        due = [notice for notice in await current_notices(core) if notice not in self._said]

        def record(db: Queries) -> None:
            for notice in due:
                core.record(db, "broker", "warning", {"warning": notice})

        for notice in due:
            logging.getLogger("attest.broker").warning("%s", notice.text)
        if due:
            await core.store.write(record)
            self._said |= dict.fromkeys(due, now)
