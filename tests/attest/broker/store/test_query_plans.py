"""No release, renewal, relayed call or sweep reads through a table that grows with use."""

import re

from attest.broker.store.postgres.session import Session
from attest.broker.store.sqlite import Connection
from tests.attest.broker.harness import grant
from tests.attest.relay.support import staged
from tests.postgres import is_postgres

# These grow only by the owner's hand, or by one row for each platform or relay process.
SMALL = {"revocations", "join_tokens", "policies", "samples", "relay_ledgers", "collateral"}
SMALL |= {"orders"}


def scanned_on_sqlite(db, sql, parameters):
    plan = " ".join(row[3] for row in db.all(f"EXPLAIN QUERY PLAN {sql}", *parameters))
    return set(re.findall(r"SCAN (?:TABLE )?([a-z_]+)", plan))


def scanned_on_postgres(db, sql, parameters):
    # Tables are tiny here, so ask whether an index could serve, and not whether it would pay.
    for choice in ("seqscan", "hashjoin", "mergejoin"):
        db.run(f"SET LOCAL enable_{choice} = off")
    [([explained],)] = db.all(f"EXPLAIN (FORMAT JSON) {sql}", *parameters)
    nodes, found = [explained["Plan"]], set()
    for node in nodes:
        nodes += node.get("Plans", [])
        narrowed = node.keys() & {"Index Cond", "Recheck Cond"}
        if node["Node Type"].endswith("Scan") and "Relation Name" in node and not narrowed:
            found.add(node["Relation Name"])
    return found


async def test_the_busy_paths_use_indexes(site, monkeypatch):
    statements = {}

    def noting(method):
        def note(db, sql, *values):
            statements[sql] = values
            return method(db, sql, *values)

        return note

    await site.broker.revoke("measurement", "c3" * 32)  # so that revocations are looked up
    await site.broker.allow(grant(max_leases=5, audiences=("vault",)))
    with monkeypatch.context() as patch:

        def watch():
            for kind in (Connection, Session):
                for name in ("run", "one", "all"):
                    patch.setattr(kind, name, noting(getattr(kind, name)))

        watch()
        guest = await site.running()
        await guest.secret()
        await guest.attest()
        await guest.token_for("vault")
        site.clock.ahead = 5000
        await site.broker.tidy()
        site.clock.ahead = 0
        patch.undo()
        async with staged(site.folder) as stage:
            watch()
            await stage.lease()
            assert await stage.outcome() == 200
            await stage.ended()
            patch.undo()

    scanned_by = scanned_on_postgres if is_postgres(site.folder) else scanned_on_sqlite
    scans = await site.broker.core.store.write(
        lambda db: {
            sql: scanned_by(db, sql, values) - SMALL - {"live"}  # that one is a subquery's name
            for sql, values in statements.items()
            if re.match("SELECT|INSERT|UPDATE|DELETE", sql)
        }
    )
    assert len(scans) > 25
    # These sweeps read one row for each of the last hour's leases.
    assert [(sql.split(" WHERE")[0], tables) for sql, tables in scans.items() if tables] == [
        ("DELETE FROM relay_tokens", {"relay_tokens"}),
        ("DELETE FROM certified", {"certified"}),
    ]
