"""What only PostgreSQL can do to a store: lose a commit's answer, fall silent, keep other time."""

import asyncio
import random
import time

import pytest

from attest.base.certificates import Credential, server_extensions
from attest.broker import init_broker, open_broker, serve
from attest.broker.store import schema
from attest.broker.store.postgres import session
from attest.broker.store.postgres import store as postgres_store
from attest.broker.store.postgres.store import CommitInDoubt
from attest.errors import BadInput, Unavailable
from tests.attest.broker.harness import AGENT, HELLO, VALUE, Guest, HttpError
from tests.attest.broker.replicas.support import LOOPBACK, Tap, status_of, verified_records
from tests.attest.relay.support import staged
from tests.postgres import Cluster, name_database, sql
from tests.support import until

pytestmark = pytest.mark.slow


async def test_any_text_comes_back_as_it_went_in(shared):
    chance = random.Random(8)
    texts = [
        "".join(chance.choices("\0\uffff0?%$1'\\é", k=chance.randrange(6))) for _ in range(300)
    ]

    def work(db):
        for text in texts:
            schema.put_setting(db, f"-{text}", text)
        return [schema.setting(db, f"-{text}") for text in texts], db.one("SELECT '?%', ?", "x")

    async with open_broker(shared) as broker:
        assert await broker.core.store.write(work) == (texts, ("?%", "x"))


async def test_a_failed_statement_spoils_no_other_work(shared):
    async with open_broker(shared) as broker:
        write = broker.core.store.write
        outcomes = await asyncio.gather(
            write(lambda db: schema.put_setting(db, "a", "set")),
            write(lambda db: db.run("INSERT INTO settings VALUES ('format', ?)", VALUE.decode())),
            write(lambda db: schema.setting(db, "a")),
            return_exceptions=True,
        )
    assert outcomes[::2] == [None, "set"]
    assert outcomes[1].cause == "The broker's store failed: UniqueViolation."


async def test_a_commit_whose_answer_is_lost_releases_nothing_and_is_not_repeated(shared, machine):
    async with Tap(shared) as tap, open_broker(shared) as broker, serve(broker, LOOPBACK) as server:
        guest = Guest(server.address, broker.identity, machine)
        await guest.attest()
        tap.lose_reply_to_commit_after = b'"action":"release"'
        with pytest.raises(HttpError, match="503"):
            await guest.secret()
        assert await guest.secret() == VALUE
        tap.lose_reply_to_commit_after = b'"action":"set-secret"'
        with pytest.raises(CommitInDoubt, match="may or may not"):
            await broker.set_secret(AGENT, "key", b"new")
        actions = [record["action"] for record in await verified_records(broker)]
    assert actions[-3:] == ["attest", "release", "set-secret"]


async def test_a_relay_refunds_once_though_it_never_hears_that_it_did(shared):
    async with Tap(shared) as tap, staged(shared) as stage:
        await stage.allow(max_bytes=100_000)
        assert await stage.outcome(data=b"x" * 5000) == 200
        await stage.ended()
        tap.lose_reply_to_commit_after = b'"action":"relay-end"'
        assert await stage.outcome(data=b"x") == 200
        await until(lambda: asyncio.sleep(0, tap.lost))
        assert await stage.outcome(data=b"xx") == 200
        ended = await stage.ended(3)
        assert [record["details"]["sent"] for record in ended] == [5000, 1, 2]
        assert await stage.spent() == (3, 5003 + 3 * len("fine"))


async def test_a_silent_database_makes_a_replica_unready_and_no_more(shared, monkeypatch, caplog):
    monkeypatch.setattr(session, "STATEMENT", 1.0)
    monkeypatch.setattr(session, "_SILENCE", 0.0)
    async with Tap(shared) as tap, open_broker(shared) as broker, serve(broker, LOOPBACK) as server:
        guest, tap.silent = Guest(server.address, broker.identity, None), True
        assert await status_of(server.address, broker.identity, "/healthz") == 503
        assert await status_of(server.address, broker.identity, "/livez") == 200
        with pytest.raises(HttpError, match="503") as failure:
            await guest.ask("/kbs/v0/auth", HELLO)
        assert "127.0.0.1" not in str(failure.value)
        tap.silent = False

        async def ready():
            return await status_of(server.address, broker.identity, "/healthz") == 200

        await until(ready)
    assert "The store failed" in caplog.text
    assert "canary" not in caplog.text


async def test_a_replica_frozen_with_the_write_lock_loses_it_and_its_write(shared):
    def freeze(db):
        schema.put_setting(db, "frozen", "yes")
        sql(shared, "INSERT INTO settings VALUES ('other', 'yes')")  # blocks this whole event loop

    async with open_broker(shared) as broker:
        with pytest.raises(Unavailable, match="store failed"):
            await broker.core.store.write(freeze)
        await broker.set_secret(AGENT, "key", b"thawed")
    assert sql(shared, "SELECT name FROM settings WHERE value = 'yes'") == [("other",)]


@pytest.mark.parametrize("error", [-3600, 3600])
async def test_a_replica_with_a_wrong_clock_keeps_the_databases(sites, monkeypatch, error):
    guest, waiting = await sites[0].running(), sites[0].guest()
    await waiting.challenge()

    class Wrong:
        monotonic = time.monotonic

        def time():
            return time.time() + error

    monkeypatch.setattr(postgres_store, "time", Wrong)
    async with open_broker(sites[0].folder) as odd, serve(odd, LOOPBACK) as server:
        await odd.tidy()
        guest.address = waiting.address = server.address
        await guest.attest()
        await waiting.submit(waiting.evidence())
    assert abs(guest.lease["iat"] - time.time()) < 60


async def test_replicas_that_start_together_migrate_once_and_an_older_one_stands_down(
    sites, monkeypatch
):
    later = ("CREATE TABLE later (id TEXT)", "INSERT INTO later VALUES ('once')")
    guest, folder = await sites[0].running(), sites[0].folder

    async def start():
        async with open_broker(folder) as broker:
            await broker.health()

    revision = "SELECT value FROM settings WHERE name = 'revision'"
    before = sql(folder, revision)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, later))
        await asyncio.gather(*(start() for _ in range(4)))
    assert sql(folder, "SELECT * FROM later") == [("once",)]
    assert sql(folder, revision) != before
    # Again, for the running replica may have looked while it, too, passed for the new release.
    sql(folder, "UPDATE settings SET value = 'unseen' WHERE name = 'revision'")
    with pytest.raises(HttpError, match=r"503.*this release reads up to"):
        await guest.attest()


async def test_of_two_inits_one_wins(cluster, tmp_path):
    url = cluster.new_database()
    for name in "ab":
        name_database(tmp_path / name, url)
    inits = [asyncio.to_thread(init_broker, tmp_path / name, simulation=None) for name in "ab"]
    outcomes = await asyncio.gather(*inits, return_exceptions=True)
    [lost] = [each for each in outcomes if isinstance(each, BadInput)]
    assert "already holds a broker" in lost.cause
    assert len(list(tmp_path.glob("*/identity.json"))) == 1


async def test_a_wrong_database_is_explained_without_the_password(cluster, tmp_path):
    url = cluster.new_database()
    for wrong, words in [
        (url, "holds no broker"),
        (url.replace("canary-", "canary-x"), "password authentication failed"),
        (f"{url}x", "does not exist"),
        (cluster.new_database("ENCODING LATIN1 TEMPLATE template0"), "encoding is LATIN1"),
    ]:
        name_database(tmp_path, wrong)
        with pytest.raises((BadInput, Unavailable), match=words) as failure:
            await open_broker(tmp_path).__aenter__()
        assert "canary" not in str(failure.value)


@pytest.mark.parametrize("default", ["off", "local", "remote_write"])
async def test_commits_are_durable_whatever_the_databases_default(cluster, shared, default):
    [(name,)] = sql(shared, "SELECT current_database()")
    cluster.administer(f"ALTER DATABASE {name} SET synchronous_commit = {default}")
    assert sql(shared, "SHOW synchronous_commit") == [("on",)]


async def test_it_works_over_verified_tls_and_refuses_another_ca(sqlite_folder, tmp_path):
    ca, other = (Credential.create(name, ca=True) for name in ("ours", "another"))
    leaf = Credential.create("database", ca, extensions=server_extensions("localhost"))
    with Cluster(durable=False) as cluster:
        cluster.crash()
        (pem := cluster.folder / "leaf.pem").touch(0o600)
        pem.write_text(leaf.to_pem())
        cluster.hand_over(pem)
        cluster.settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
        cluster.start()
        url = (cluster.adopt(sqlite_folder) / "store.url").read_text()
        checks = f"hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={tmp_path}/ca.pem"
        name_database(sqlite_folder, f"{url.replace('127.0.0.1', 'localhost')}?{checks}")
        (tmp_path / "ca.pem").write_text(ca.certificate_pem)
        async with open_broker(sqlite_folder) as broker:
            await broker.set_secret(AGENT, "key", bytes(60_000))
        (tmp_path / "ca.pem").write_text(other.certificate_pem)
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await open_broker(sqlite_folder).__aenter__()
