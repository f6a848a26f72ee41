"""The nonces that have been used. Each time here is in lease time."""

import os

from attest.broker.store.encryption import KEY_BYTES, MasterKeys
from attest.broker.store.schema import Queries, mark_changed, put_setting, setting

_CLOCK_SKEW = 30.0  # between processes that share a store


def swept_until(db: Queries) -> float:
    """Used nonces that expired by this time have been forgotten."""
    return float(setting(db, "swept-until") or 0)


def is_used(db: Queries, nonce: str) -> bool:
    """The answer holds only for a nonce that expires after `swept_until`."""
    return db.one("SELECT 1 FROM burnt WHERE nonce = ?", nonce) is not None


def mark_used(db: Queries, nonce: str, expires: float) -> None:
    """Remember a nonce until it has expired."""
    db.run("INSERT INTO burnt VALUES (?, ?)", nonce, expires)


def sweep_nonces(db: Queries, master: MasterKeys, now: float) -> None:
    """Forget the nonces that have expired."""
    if swept_until(db) > now:
        void_challenges(db, master)  # the clock was set back, so new nonces would look expired
    [(latest,)] = db.all("SELECT MAX(expires) FROM burnt WHERE expires <= ?", now - _CLOCK_SKEW)
    if latest is not None:
        db.run("DELETE FROM burnt WHERE expires <= ?", latest)
        put_setting(db, "swept-until", repr(latest))


def void_challenges(db: Queries, master: MasterKeys) -> None:
    """Invalidate every challenge issued so far, by changing the key."""
    master.put(db, "key/challenge", os.urandom(KEY_BYTES))
    db.run("DELETE FROM burnt")
    put_setting(db, "swept-until", "")
    mark_changed(db)
