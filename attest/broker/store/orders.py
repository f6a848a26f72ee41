"""Standing orders: jobs that the host may start again and again.

An order's id stands wherever a job's does, so budgets, revocation and state attach to it.
"""

from typing import NamedTuple

import msgspec

from attest.broker.store.jobs import Terms, job_by_id
from attest.broker.store.leases import Lease
from attest.broker.store.schema import Queries, json_text
from attest.errors import Refused
from attest.policy import Facts

# For this long after its expiry or revocation, an order keeps its arguments and keys.
KEPT_AFTER_EXPIRY = 30 * 86400.0


class StandingOrder(Terms, kw_only=True):
    """An order for any number of runs, within its limits."""

    measurements: dict[str, tuple[str, ...]]  # the code that may run it, each with its TEEs
    max_leases: int  # live at once
    max_starts: int  # in any `per` seconds
    per: float
    suspended: bool = False  # by a restore of the broker

    def save(self, db: Queries) -> None:
        keys_until = self.expires + KEPT_AFTER_EXPIRY if self.has_secrets else None
        row = {"created": self.created, "keys_until": keys_until, "content": json_text(self)}
        db.put("orders", {"id": self.id}, **row)

    def require_in_force(self, facts: Facts, now: float) -> None:
        """Raise Refused unless it covers this run. Each use of a lease asks again."""
        tees = self.measurements.get(facts.measurement or "", ())
        if facts.agent != self.agent or facts.tee not in tees:
            raise Refused(
                "order-mismatch",
                f"The order is not for {facts.agent} with measurement {facts.measurement} "
                f"on the TEE {facts.tee!r}.",
                f"The owner adds a build with `enclave broker order change {self.id} --add HEX`.",
            )
        if self.suspended:
            raise Refused(
                "order-suspended",
                "The order is suspended, because the broker was restored from a backup.",
                f"The owner checks it, and runs `enclave broker order resume {self.id}`.",
            )
        if now >= self.expires:
            remedy = f"The owner runs `enclave broker order change {self.id} --expires WHEN`."
            raise Refused("order-expired", "The order has expired.", remedy)


class OrderRun(NamedTuple):
    """One start of an order."""

    lease: str
    measurement: str
    began: float  # in lease time


_DECODER = msgspec.json.Decoder(StandingOrder)


def find_order(db: Queries, order_id: str) -> StandingOrder | None:
    """The order with this id, if there is one."""
    return db.value(_DECODER.decode, "SELECT content FROM orders WHERE id = ?", order_id)


def terms_by_id(db: Queries, named: str) -> Terms:
    """The order or the job with this id, or else a refusal."""
    return find_order(db, named) or job_by_id(db, named)


def latest_orders(db: Queries, count: int) -> list[StandingOrder]:
    """The last `count` orders, oldest first."""
    rows = db.all("SELECT content FROM orders ORDER BY created DESC, id LIMIT ?", count)
    return [_DECODER.decode(content) for (content,) in reversed(rows)]


def orders_in_use(db: Queries, now: float) -> list[StandingOrder]:
    """The orders that have a lease which is live at the lease time `now`."""
    live = "SELECT order_id FROM leases JOIN order_runs ON lease = leases.id WHERE live_until > ?"
    rows = db.all(f"SELECT content FROM orders WHERE id IN ({live}) ORDER BY id", now)  # noqa: S608
    return [_DECODER.decode(content) for (content,) in rows]


def note_run(db: Queries, order_id: str, lease: Lease) -> None:
    """Count a new lease as a start of the order."""
    row = lease.id, order_id, lease.facts.measurement, lease.since
    db.run("INSERT INTO order_runs VALUES (?, ?, ?, ?)", *row)


def runs_of(db: Queries, order_id: str, count: int) -> list[OrderRun]:
    """The order's last `count` starts, newest first."""
    sql = "SELECT lease, measurement, began FROM order_runs WHERE order_id = ? "
    return [OrderRun(*row) for row in db.all(sql + "ORDER BY began DESC LIMIT ?", order_id, count)]


def live_leases(db: Queries, order_id: str, now: float) -> list[Lease]:
    """The order's leases that are live at the lease time `now`, the next to lapse first."""
    sql = (
        "SELECT content FROM leases JOIN order_runs ON lease = leases.id "
        "WHERE order_id = ? AND live_until > ? ORDER BY live_until"
    )
    found = (msgspec.json.decode(content, type=Lease) for (content,) in db.all(sql, order_id, now))
    return [lease for lease in found if not lease.ended]  # another replica's clock may be ahead


def suspend_all(db: Queries) -> None:
    """Let no order start until its owner has resumed it."""
    for (content,) in db.all("SELECT content FROM orders"):
        order = _DECODER.decode(content)
        order.suspended = True
        order.save(db)


def expire_long_revoked(db: Queries, now: float) -> None:
    """Bring an order's expiry back to its revocation, once that is old enough to erase its keys."""
    sql = (
        "SELECT content, revocations.created FROM revocations JOIN orders ON orders.id = subject "
        "WHERE kind = 'order' AND revocations.created < ?"
    )
    for content, revoked in db.all(sql, now - KEPT_AFTER_EXPIRY):
        if (order := _DECODER.decode(content)).expires > revoked:
            order.expires = revoked
            order.save(db)
