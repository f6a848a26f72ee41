"""From SQLite to PostgreSQL, and the commands on a database."""

import asyncio
import json
import os

import pytest

from attest.broker import open_broker, serve
from attest.broker.admin.backup import back_up
from attest.broker.admin.moving import move_to_postgres
from attest.broker.store import schema
from attest.broker.store.postgres import copying
from attest.broker.store.sqlite import Connection
from attest.errors import BadInput, Unavailable
from tests.attest.broker.harness import AGENT, VALUE, Guest, HttpError, refused
from tests.attest.broker.replicas.support import LOOPBACK, Tap, replica, supplied, verified_records
from tests.deployment import succeed
from tests.postgres import name_database
from tests.support import enclave

pytestmark = pytest.mark.slow


def contents(path):
    db = Connection(path)
    tables = db.all("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'backup'")
    found = {name: set(db.all(f"SELECT * FROM {name}")) for (name,) in tables}
    db.close()
    return found


async def test_a_serving_broker_moves_and_its_leases_and_spent_nonces_with_it(
    cluster, sqlite_folder, machine
):
    env = {"ENCLAVE_STORE_URL": cluster.new_database()}
    async with open_broker(sqlite_folder) as old, serve(old, LOOPBACK) as server:
        guest = Guest(server.address, old.identity, machine)
        await guest.challenge()
        await guest.submit(evidence := guest.evidence())
        before = await verified_records(old)
        said = succeed(enclave("broker", "move", "--dir", sqlite_folder, "--json", env=env))
        assert json.loads(said)["records"] == len(before)
        with pytest.raises(HttpError, match=r"503.*has moved"):
            await guest.secret()
        with pytest.raises(Unavailable, match="has moved"):
            await old.revoke_lease(guest.lease["id"])

    name_database(sqlite_folder, env["ENCLAVE_STORE_URL"])
    async with replica(supplied(sqlite_folder)) as new, open_broker(sqlite_folder) as owner:
        guest.address = new.address
        with refused("nonce-reused"):
            await guest.submit(evidence)
        await guest.attest()
        assert await guest.secret() == VALUE
        after = await verified_records(owner)
    assert after[: len(before)] == before
    assert after[len(before)]["action"] == "move"

    name_database(sqlite_folder, cluster.new_database())
    with pytest.raises(BadInput, match="moved already"):
        await move_to_postgres(sqlite_folder)


async def test_every_row_of_every_table_goes_there_and_back(
    cluster, sqlite_folder, tmp_path, monkeypatch
):
    later = (*schema.MIGRATIONS, ("CREATE TABLE later (a TEXT, b BYTEA, c DOUBLE PRECISION)",))
    for module in (schema, copying):
        monkeypatch.setattr(module, "MIGRATIONS", later)
    rows = [("\0\uffff\t\\N\n", bytes(range(256)), 0.1 + 0.2), ("", b"", 1e-300), (None,) * 3]
    async with open_broker(sqlite_folder) as broker:
        for row in rows:
            await broker.core.store.write(
                lambda db, row=row: db.run("INSERT INTO later VALUES (?, ?, ?)", *row)
            )
    before = contents(sqlite_folder / "store.db")
    back_up(cluster.adopt(sqlite_folder), tmp_path / "backup")
    assert contents(tmp_path / "backup") == before
    assert before["later"] == set(rows)


async def test_a_move_that_fails_leaves_the_broker_as_it_was(cluster, sqlite_folder, monkeypatch):
    url = cluster.new_database()
    cluster.administer("CREATE TABLE audit (theirs TEXT)", url.rpartition("/")[2])
    with monkeypatch.context() as patch:
        patch.setenv("ENCLAVE_STORE_URL", url)
        with pytest.raises(Unavailable, match="DuplicateTable"):
            await move_to_postgres(sqlite_folder)
    async with open_broker(sqlite_folder) as broker:
        await broker.set_secret(AGENT, "key", b"still here")


async def test_a_move_in_doubt_leaves_one_broker_and_can_be_repeated(cluster, sqlite_folder):
    name_database(sqlite_folder, cluster.new_database())
    async with Tap(sqlite_folder) as tap:
        tap.lose_reply_to_commit_after = b'"action":"move"'
        with pytest.raises(Unavailable, match="Run this command again"):
            await move_to_postgres(sqlite_folder)
    with pytest.raises(Unavailable, match="has moved"):
        await open_broker(sqlite_folder, scratch=True).__aenter__()
    await move_to_postgres(sqlite_folder)
    async with open_broker(sqlite_folder) as broker:
        assert [each["action"] for each in await verified_records(broker)].count("move") == 1


async def test_of_two_moves_at_once_the_second_is_turned_away(cluster, sqlite_folder):
    name_database(sqlite_folder, cluster.new_database())
    moves = [move_to_postgres(sqlite_folder) for _ in range(2)]
    outcomes = await asyncio.gather(*moves, return_exceptions=True)
    with pytest.raises(Unavailable, match="has moved"):
        await open_broker(sqlite_folder, scratch=True).__aenter__()
    assert "Another command" in outcomes[1].cause


def test_after_init_the_commands_need_only_the_url_and_the_key(cluster, tmp_path):
    env = {"ENCLAVE_STORE_URL": cluster.new_database(), "ENCLAVE_MASTER_KEY": os.urandom(32).hex()}

    def broker(*words, stdin=""):
        return enclave("broker", *words, env=env | {"ENCLAVE_HOME": "/proc/nowhere"}, stdin=stdin)

    succeed(broker("init", "--dir", tmp_path / "owner"))
    assert [path.name for path in (tmp_path / "owner").iterdir()] == ["identity.json"]
    again = broker("init", "--dir", tmp_path / "again")
    assert (again.returncode, "already holds a broker" in again.stderr) == (2, True)
    assert succeed(broker("identity")) == (tmp_path / "owner/identity.json").read_text()
    succeed(broker("secret", "set", "a/b", stdin="value"))
    succeed(broker("backup", tmp_path / "backup"))

    del env["ENCLAVE_STORE_URL"]
    assert "already holds a broker" in broker("init", "--dir", tmp_path / "owner").stderr
    succeed(broker("restore", tmp_path / "backup", "--dir", tmp_path / "sqlite"))
    assert "a/b" in succeed(broker("secret", "list", "--dir", tmp_path / "sqlite"))
