"""/healthz and /livez, on stores whose disk really fills."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from attest.broker import open_broker, serve
from attest.broker.store import sqlite, upkeep
from attest.errors import Unavailable
from tests.attest.broker.harness import AGENT, VALUE, Guest
from tests.attest.broker.replicas.support import LOOPBACK, status_of
from tests.postgres import is_postgres, sql
from tests.support import until


@pytest.fixture(autouse=True)
def _no_result_stands(monkeypatch):
    monkeypatch.setattr(upkeep, "FRESH_SECONDS", 0)


@pytest.fixture
def disk():
    """A small file system of its own."""
    with tempfile.TemporaryDirectory() as name:
        mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", name]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        yield Path(name)
        subprocess.run(["umount", "--lazy", name], check=True)


@contextmanager
def filled(disk):
    with open(disk / "filler", "wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(2**20))
    yield
    (disk / "filler").unlink()


async def probes(server, broker):
    paths = ("/healthz", "/livez")
    return [await status_of(server.address, broker.identity, path) for path in paths]


async def fails_while_full_and_recovers(folder, disk, machine):
    async with open_broker(folder) as broker, serve(broker, LOOPBACK) as server:
        assert await probes(server, broker) == [200, 200]
        with filled(disk):
            assert await probes(server, broker) == [503, 200]
            with pytest.raises(Unavailable, match=r"(?i)full"):
                await broker.set_secret(AGENT, "large", os.urandom(60_000))
            assert await probes(server, broker) == [503, 200]
        assert await probes(server, broker) == [200, 200]
        guest = Guest(server.address, broker.identity, machine)
        await guest.attest()
        assert await guest.secret() == VALUE
    assert sql(folder, "SELECT digest FROM shared WHERE digest = 'probe'") == []


async def test_sqlite_on_a_full_disk_is_unready_but_alive(sqlite_folder, disk, machine):
    await fails_while_full_and_recovers(shutil.copytree(sqlite_folder, disk / "b"), disk, machine)


@pytest.mark.slow
async def test_postgres_on_a_full_disk_is_unready_but_alive(cluster, sqlite_folder, disk, machine):
    """The log is on another disk, so the server stays up and answers every read."""
    (disk / "space").mkdir()
    cluster.hand_over(disk / "space")
    cluster.administer(f"CREATE TABLESPACE small OWNER broker LOCATION '{disk}/space'")
    [(name,)] = sql(cluster.adopt(sqlite_folder), "SELECT current_database()")
    try:
        cluster.administer(f"ALTER DATABASE {name} SET TABLESPACE small")
        await fails_while_full_and_recovers(sqlite_folder, disk, machine)
    finally:
        cluster.administer(f"DROP DATABASE {name} WITH (FORCE)")
        cluster.administer("DROP TABLESPACE small")


async def test_a_store_that_takes_no_writes_is_unready_on_every_listener(site):
    if is_postgres(site.folder):
        pytest.skip("only SQLite can be given a size")
    await site.broker.core.store.write(lambda db: db.all("PRAGMA max_page_count=1"))
    for address in (site.server.address, site.server.admin_address):
        assert await status_of(address, site.broker.identity, "/healthz") == 503
        assert await status_of(address, site.broker.identity, "/livez") == 200


async def test_a_write_that_hangs_fails_liveness_too(site, monkeypatch):
    if is_postgres(site.folder):
        pytest.skip("only SQLite commits in this process")
    monkeypatch.setattr(sqlite, "_QUICK_COMMIT", 0)  # so that commits leave the event loop
    await site.broker.set_secret(AGENT, "key", VALUE)
    store, disk_answers = site.broker.core.store, threading.Event()
    commit = store._make_durable
    with monkeypatch.context() as hung:
        hung.setattr(store, "_make_durable", lambda: disk_answers.wait(30) and commit())
        hung.setattr(upkeep, "TIMEOUT_SECONDS", 0.05)
        assert await probes(site.server, site.broker) == [503, 200]
        hung.setattr(upkeep, "STUCK_SECONDS", 0.01)
        assert await probes(site.server, site.broker) == [503, 503]
    disk_answers.set()

    async def recovered():
        return await probes(site.server, site.broker) == [200, 200]

    await until(recovered)


async def test_a_flood_of_checks_costs_one_write(site, monkeypatch):
    monkeypatch.setattr(upkeep, "FRESH_SECONDS", 3600)
    store, writes = site.broker.core.store, []
    write = store.write
    monkeypatch.setattr(store, "write", lambda work: writes.append(work) or write(work))
    for _ in range(2):
        await asyncio.gather(*(site.broker.health() for _ in range(50)))
    assert len([work for work in writes if work.__module__ == upkeep.__name__]) == 1
