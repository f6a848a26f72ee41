"""The store, its master key, its audit log and its backups."""

import asyncio
import os
import shutil
import sqlite3
import threading

import pytest

from attest.broker import init_broker, open_broker, serve
from attest.broker.admin.auditor import AuditTrail, to_ocsf
from attest.broker.admin.backup import back_up, restore
from attest.broker.audit import Head
from attest.broker.store import schema, sqlite
from attest.errors import BadInput, Unavailable
from enclave.host.simulation import simulation_kit
from tests.attest.broker.harness import AGENT, VALUE, Guest, HttpError, refused
from tests.postgres import is_postgres, on_chosen_store, sql


async def stored_value(folder):
    async with open_broker(folder) as broker:
        return (await broker.secret_source.read(AGENT, "key", None)).value


async def verified(broker, earlier=None):
    return [entry async for entry in (await AuditTrail.open(broker)).entries(earlier)]


async def test_a_failed_write_undoes_itself_and_not_its_batch(site):
    def put(name):
        def work(db):
            schema.put_setting(db, name, "set")
            if name == "bad":
                raise KeyError(name)

        return site.broker.core.store.write(work)

    outcomes = await asyncio.gather(put("a"), put("bad"), put("b"), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), KeyError, type(None)]
    assert sql(site.folder, "SELECT name FROM settings WHERE value = 'set' ORDER BY 1") == [
        ("a",),
        ("b",),
    ]


async def test_writes_go_on_after_a_failed_commit_has_ended_an_attestation(site, monkeypatch):
    """The failure passes through the lane that is by then waiting on the next commit."""
    writes, behind = site.broker.core.store._writes, []
    commit, guest = writes._run, site.guest()

    async def fail_once(batch):
        if not behind:
            behind.append(asyncio.create_task(site.broker.set_secret(AGENT, "other", VALUE)))
            while not writes._waiting:
                await asyncio.sleep(0)
            raise Unavailable("The store has gone.")
        await asyncio.sleep(0.01)
        return await commit(batch)

    await guest.challenge()
    monkeypatch.setattr(writes, "_run", fail_once)
    async with asyncio.timeout(30):
        with pytest.raises(HttpError, match="The store has gone"):
            await guest.submit(guest.evidence())
        await behind[0]
        assert await (await site.running()).secret() == VALUE


async def test_a_full_disk_acknowledges_nothing_and_recovers(site):
    if is_postgres(site.folder):
        pytest.skip("only SQLite can be given a size")

    def limit(pages):
        return site.broker.core.store.write(lambda db: db.all(f"PRAGMA max_page_count={pages}"))

    await limit(1)
    with pytest.raises(Unavailable, match="full"):
        await site.broker.set_secret(AGENT, "key", bytes(60_000))
    await limit(100_000)
    assert await (await site.running()).secret() == VALUE
    assert "set-secret" not in [entry.fields["action"] for entry in await verified(site.broker)][2:]


@pytest.mark.parametrize(("limit", "on_the_loop"), [(0, False), (3600, True)])
async def test_only_a_quick_disk_holds_up_the_event_loop(site, monkeypatch, limit, on_the_loop):
    if is_postgres(site.folder):
        pytest.skip("only SQLite commits in this process")
    monkeypatch.setattr(sqlite, "_QUICK_COMMIT", limit)
    await site.broker.set_secret(AGENT, "key", VALUE)
    threads = {}
    connection = await site.broker.core.store.write(lambda db: db.raw)
    connection.set_trace_callback(lambda sql: threads.update({sql: threading.get_ident()}))
    assert await (await site.running()).secret() == VALUE
    assert (threads["COMMIT"] == threading.get_ident()) == on_the_loop


async def test_a_disk_that_fails_is_not_taken_for_a_quick_one(site, monkeypatch):
    if is_postgres(site.folder):
        pytest.skip("only SQLite commits in this process")
    monkeypatch.setattr(sqlite, "_QUICK_COMMIT", 3600)
    write, threads = site.broker.core.store.write, []
    connection = await write(lambda db: db.raw)

    def refuse_commits(action, word, *_):
        if (action, word) != (sqlite3.SQLITE_TRANSACTION, "COMMIT"):
            return sqlite3.SQLITE_OK
        threads.append(threading.get_ident())
        return sqlite3.SQLITE_DENY

    connection.set_authorizer(refuse_commits)
    for _ in range(2):
        with pytest.raises(Unavailable, match="not authorized"):
            await write(schema.mark_changed)
    connection.set_authorizer(None)
    assert [each == threading.get_ident() for each in threads] == [True, False]
    assert await (await site.running()).secret() == VALUE


async def test_no_secret_leaves_without_its_record(site):
    guest = await site.running()
    sql(site.folder, "ALTER TABLE audit RENAME TO elsewhere")
    with pytest.raises(HttpError, match="503"):
        await guest.secret()


async def test_a_newer_format_is_refused_and_an_older_one_migrated(folder, monkeypatch):
    later = (*schema.MIGRATIONS, ("CREATE TABLE later (id TEXT)",))
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", later)
        assert await stored_value(folder) == VALUE
    assert sql(folder, "SELECT * FROM later") == []
    with pytest.raises(BadInput, match=f"format {len(later)}"):
        await stored_value(folder)


def test_init_never_overwrites_and_keeps_its_files_private(folder):
    before = (folder / "identity.json").read_bytes()
    with pytest.raises(BadInput, match="already holds a broker"):
        init_broker(folder, simulation=None)
    assert (folder / "identity.json").read_bytes() == before
    assert [path.name for path in folder.iterdir() if path.stat().st_mode & 0o77] == [
        "identity.json"
    ]


async def test_one_sealed_value_cannot_stand_in_for_another(folder):
    [(key,)] = sql(folder, "SELECT value FROM sealed WHERE label = 'key/ca'")
    sql(folder, "UPDATE sealed SET value = ? WHERE label LIKE 'secret/%'", key)
    with pytest.raises(Unavailable, match="altered"):
        await stored_value(folder)


async def test_the_master_key_rotates_under_a_running_broker(site):
    if is_postgres(site.folder):
        with pytest.raises(BadInput, match="unknown to the other replicas"):
            await site.broker.rotate_master_key()
        return
    key_file = site.folder / "master.key"
    old = key_file.read_text()
    async with open_broker(site.folder) as owner:
        _, retired = await owner.rotate_master_key()
    assert retired.read_text() == old
    assert old not in key_file.read_text()
    assert await (await site.running()).secret() == VALUE
    key_file.write_text(old)
    with pytest.raises(Unavailable, match="was not given"):
        await stored_value(site.folder)


async def test_the_master_key_moves_to_the_environment_and_then_to_a_file(
    folder, monkeypatch, tmp_path
):
    first, second = os.urandom(32).hex(), os.urandom(32).hex()
    for keys in (first, f"{second},{first}"):
        monkeypatch.setenv("ENCLAVE_MASTER_KEY", keys)
        async with open_broker(folder) as broker:
            await broker.rotate_master_key()
            with pytest.raises(BadInput, match="already uses"):
                await broker.rotate_master_key()
    assert not (folder / "master.key").exists()
    monkeypatch.setenv("ENCLAVE_MASTER_KEY", "hunter2")
    with pytest.raises(BadInput, match="does not hold a master key") as failure:
        await stored_value(folder)
    assert "hunter2" not in str(failure.value)
    monkeypatch.delenv("ENCLAVE_MASTER_KEY")
    (tmp_path / "key").write_text(f"{second.upper()}\r\n", encoding="utf-8-sig")
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", str(tmp_path / "key"))
    assert await stored_value(folder) == VALUE


async def test_a_backup_restores_the_broker_and_revives_no_nonce(site, tmp_path):
    guest, backup, target = site.guest(), tmp_path / "backup", tmp_path / "restored"
    await guest.challenge()
    back_up(site.folder, backup)
    evidence = guest.evidence()
    await guest.submit(evidence)
    assert VALUE not in backup.read_bytes()

    before = list(on_chosen_store(target).glob("*"))
    with pytest.raises(Unavailable, match="master key"):
        await restore(backup, target)
    assert list(target.iterdir()) == before
    shutil.copy(site.folder / "master.key", target)
    assert await restore(backup, target) == site.broker.identity
    assert simulation_kit(target)["platform"]
    async with open_broker(target) as broker, serve(broker, ("127.0.0.1", 0)) as server:
        guest.address = server.address
        with refused("unknown-session"):
            await guest.submit(evidence)
        fresh = Guest(server.address, broker.identity, site.machine)
        await fresh.attest()
        assert await fresh.secret() == VALUE
        assert "restore" in [entry.fields["action"] for entry in await verified(broker)]

    with pytest.raises(BadInput, match="already holds"):
        await restore(backup, site.folder)
    with pytest.raises(BadInput, match="exists"):
        back_up(site.folder, backup)
    backup.write_bytes(backup.read_bytes()[:20_000])
    with pytest.raises(BadInput, match="as a backup"):
        await restore(backup, tmp_path / "third")


@pytest.mark.parametrize(
    ("tampering", "words"),
    [
        ("UPDATE audit SET record = replace(record, 'key', 'kay') WHERE number = 2", "Record 2"),
        ("DELETE FROM audit WHERE number = 3", "Record 3"),
        ("DELETE FROM audit WHERE number > 3", "ends at record 3"),
        ("INSERT INTO audit VALUES (99, '{}', '')", "ends at record 99"),
        ("DELETE FROM audit", "ends at record 0"),
    ],
)
async def test_tampering_with_the_log_shows(folder, tampering, words):
    sql(folder, tampering)
    async with open_broker(folder) as broker:
        with refused("audit-chain", words):
            await verified(broker)


async def test_a_rewritten_chain_does_not_reach_the_signed_head(folder):
    chain = Head()
    for number, record in sql(folder, "SELECT number, record FROM audit ORDER BY number"):
        chain = chain.after(record := record.replace("node-1", "node-9"))
        sql(
            folder,
            "UPDATE audit SET record = ?, hash = ? WHERE number = ?",
            record,
            chain.hash,
            number,
        )
    async with open_broker(folder) as broker:
        with refused("audit-chain", "signed head"):
            await verified(broker)
        sql(folder, "UPDATE settings SET value = value || 'A' WHERE name = 'audit-head'")
        with pytest.raises(Unavailable, match="head"):
            await broker.set_secret(AGENT, "key", b"x")


async def test_a_kept_head_shows_a_store_that_was_put_back(sqlite_folder, tmp_path):
    older = on_chosen_store(shutil.copytree(sqlite_folder, tmp_path / "older"))
    folder = on_chosen_store(sqlite_folder)
    async with open_broker(folder) as broker:
        await broker.set_secret(AGENT, "key", b"x")
        kept = (await AuditTrail.open(broker)).statement
        await broker.set_secret(AGENT, "key", b"y")
        assert await verified(broker, kept)
    async with open_broker(older) as broker:
        with refused("audit-chain", "once had"):
            await verified(broker, kept)
        await broker.set_secret(AGENT, "other", b"z")
        with refused("audit-chain", "not the log seen before"):
            await verified(broker, kept)


async def test_decisions_export_as_ocsf_across_pages(site, monkeypatch):
    monkeypatch.setattr("attest.broker.admin.auditor.PAGE_RECORDS", 2)
    await (await site.running()).secret()
    with refused("missing-tpm"):
        await site.running(tpm=False)
    events = [to_ocsf(entry, site.broker.identity) for entry in await verified(site.broker)]
    assert [event["metadata"]["sequence"] for event in events] == list(range(1, len(events) + 1))
    *_, release, refusal = events
    assert (release["type_uid"], release["status_id"]) == (600302, 1)
    assert release["unmapped"]["secrets"] == {"key": 1}
    assert (refusal["status_id"], refusal["status_code"]) == (2, "missing-tpm")
    assert refusal["src_endpoint"] == {"ip": "127.0.0.1"}
    assert refusal["metadata"]["labels"] == ["simulated"]


async def test_work_that_is_undone_leaves_no_mark_on_the_commit_that_it_shared(site):
    core = site.broker.core

    def work(db, name):
        core.record(db, "test", name, {})
        if name == "undone":
            raise BadInput("No.")

    names = ["first", "undone", "second", "undone"]
    writes = [core.store.write(lambda db, name=name: work(db, name)) for name in names]
    await asyncio.gather(*writes, return_exceptions=True)
    trail = await AuditTrail.open(site.broker)
    assert [entry.fields["action"] async for entry in trail.entries()][-2:] == ["first", "second"]


async def test_a_first_read_during_a_slow_commit_opens_no_file(sqlite_folder, monkeypatch):
    """That may come after weeks, when the broker has no descriptor to spare."""

    def held():
        links = (os.path.realpath(each.path) for each in os.scandir("/proc/self/fd"))
        return sorted(link for link in links if link.startswith(str(sqlite_folder)))

    def slow_commit():
        committing.set()
        has_read.wait(30)
        make_durable()

    committing, has_read = threading.Event(), threading.Event()
    async with open_broker(sqlite_folder) as broker:
        store, before = broker.core.store, held()
        make_durable, store._disk_is_quick = store._make_durable, False
        monkeypatch.setattr(store, "_make_durable", slow_commit)
        writing = asyncio.create_task(store.write(lambda db: schema.put_setting(db, "a", "set")))
        await asyncio.to_thread(committing.wait)
        assert not await store.read(lambda db: schema.setting(db, "a"))
        has_read.set()
        await writing
        assert held() == before != []
