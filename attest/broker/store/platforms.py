"""Platforms: those that the owner has confirmed, those that wait, their ratings and collateral.

One stolen attestation key forges any measurement, but only under its own platform's PPID. Nothing
that a host says confirms a platform: not its enrolment, and not its quote.

Each table's `ppid` is a `platform_name`, so that what holds for one TEE on a chip is kept apart.
"""

from collections.abc import Iterable, Mapping

import msgspec

from attest.broker.store.schema import Queries, Row, Store, json_text, mark_changed
from attest.evidence.verifier import platform_name, tee_suffix
from attest.policy import Facts

MAX_WAITING = 1000
SOURCE_LABEL = "collateral-source"


def note_waiting(db: Queries, facts: Facts, now: float) -> None:
    """Remember the platform of a run that was refused for nothing else."""
    name = platform_name(facts.ppid, facts.tee)
    db.put("waiting_platforms", {"ppid": name}, agent=facts.agent, host=facts.host, seen=now)
    # Platforms with no enrolled host are dropped first, so that they cannot crowd out the rest.
    db.run(
        "DELETE FROM waiting_platforms WHERE ppid NOT IN "
        "(SELECT ppid FROM waiting_platforms ORDER BY host IS NULL, seen DESC LIMIT ?)",
        MAX_WAITING,
    )


class Sighting(msgspec.Struct, frozen=True):
    """A genuine quote from a platform, and the enrolled host whose TPM answered beside it."""

    agent: str
    host: str | None
    seen: float


def confirmed_platforms(db: Queries) -> dict[str, str]:
    """The owner's remark on each, by its PPID."""
    return dict(db.all("SELECT ppid, why FROM confirmed_platforms"))


def waiting_platforms(db: Queries) -> dict[str, Sighting]:
    """The last refused run of each, by its PPID."""
    return {row[0]: Sighting(*row[1:]) for row in db.all("SELECT * FROM waiting_platforms")}


def confirm_platform(db: Queries, ppid: str, why: str) -> None:
    """Confirming it again replaces the remark."""
    db.put("confirmed_platforms", {"ppid": ppid}, why=why)


def forget_platform(db: Queries, ppid: str) -> bool:
    """Return whether it was confirmed or waiting."""
    confirmed = db.run("DELETE FROM confirmed_platforms WHERE ppid = ?", ppid)
    return bool(confirmed + db.run("DELETE FROM waiting_platforms WHERE ppid = ?", ppid))


def keep_sample(db: Queries, platform: str, quote: bytes) -> None:
    """Keep one quote from a platform, by which it can be rated again while it has leases."""
    db.run("INSERT INTO samples VALUES (?, ?) ON CONFLICT DO NOTHING", platform, quote)


def sample_of(db: Queries, platform: str) -> bytes:
    """The quote that was kept. If none was, no bytes, which every verifier refuses."""
    return db.value(bytes, "SELECT quote FROM samples WHERE platform = ?", platform) or b""


def note_rating(db: Queries, facts: Facts) -> None:
    """Remember a new run's lowered rating, so that the warning outlasts a short run."""
    name = platform_name(facts.ppid, facts.tee)
    if facts.former_ratings:
        db.put("lowered_ratings", {"ppid": name, "agent": facts.agent}, facts=json_text(facts))
    else:
        db.run("DELETE FROM lowered_ratings WHERE ppid = ? AND agent = ?", name, facts.agent)


def lowered_ratings(db: Queries) -> list[Facts]:
    """The facts of each agent's last run on each platform whose rating has been lowered."""
    rows = db.all("SELECT facts FROM lowered_ratings")
    return [msgspec.json.decode(text, type=Facts) for (text,) in rows]


class CollateralTable:
    """One TEE's rows, as the `Storage` of its collateral."""

    def __init__(self, store: Store, tee: str) -> None:
        self._store, self._suffix = store, tee_suffix(tee)

    async def get(self, key: str) -> bytes | None:
        sql = "SELECT value FROM collateral WHERE name = ?"
        return await self._store.read(lambda db: db.value(bytes, sql, key + self._suffix))

    async def put(self, key: str, value: bytes, seen: Mapping[str, bytes]) -> bool:
        def swap(db: Queries) -> bool:
            if self._own(db.all("SELECT name, value FROM collateral")) != seen:
                return False
            if seen.get(key) != value:
                db.put("collateral", {"name": key + self._suffix}, value=value)
                mark_changed(db, "collateral-revision")  # it may revoke a platform
            return True

        return await self._store.write(swap)

    async def list(self) -> Iterable[str]:
        rows = await self._store.read(lambda db: db.all("SELECT name, NULL FROM collateral"))
        return self._own(rows).keys()

    def _own(self, rows: Iterable[Row]) -> dict[str, bytes]:
        return {
            name.removesuffix(self._suffix): value
            for name, value in rows
            if (name.endswith(self._suffix) if self._suffix else "@" not in name)
        }
