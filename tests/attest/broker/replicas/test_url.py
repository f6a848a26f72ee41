"""Naming the database. Nothing here connects to one."""

import random
import subprocess
import sys

import pytest

from attest.broker.store.encryption import MasterKeys
from attest.broker.store.location import find_store, named_database
from attest.broker.store.schema import MAX_URL_BYTES
from attest.errors import BadInput, Unavailable
from tests.postgres import name_database

CANARY = "hunter2"


@pytest.fixture
def named(monkeypatch, tmp_path):
    def named(url):
        monkeypatch.setenv("ENCLAVE_STORE_URL", url)
        return named_database(tmp_path)

    return named


@pytest.mark.parametrize(
    "url",
    [
        f"mysql://u:{CANARY}@localhost/db",
        f"host=localhost password={CANARY}",
        f"postgresql://u:a@{CANARY}@localhost/db",
        f"postgresql://u:{CANARY}/x@localhost/db",
        f"postgresql://localhost?password={CANARY}@x",
        f"postgresql://u:{CANARY}%zz@localhost/db",
        f"postgresql://u:{CANARY}%ff@localhost/db",
        f"postgresql://u:{CANARY}/db",
        f"postgresql://u:{CANARY}@/db",
        f"postgresql://u@localhost/db?{CANARY}=1",
        f"postgresql://u:{CANARY}@localhost/" + "d" * MAX_URL_BYTES,
    ],
    ids=lambda url: url[:50],
)
def test_a_bad_url_is_refused_unquoted(named, url):
    with pytest.raises(BadInput, match="does not hold a PostgreSQL URL") as failure:
        named(url)
    assert CANARY not in str(failure.value)
    assert failure.value.__context__ is None


def test_no_typed_password_is_taken_for_anything_that_an_error_names(named):
    chance, accepted = random.Random(8), 0
    for _ in range(500):
        left, right = ("".join(chance.choices("a1@/?:%&=,#[ ", k=2)) for _ in range(2))
        try:
            options = named(f"postgres://u:{left}{CANARY}{right}@localhost/db").options
        except BadInput:
            continue
        accepted += 1
        assert [name for name, value in options.items() if CANARY in value] == ["password"]
    assert accepted > 50


@pytest.mark.parametrize(
    "place", ["db.test/d?", "localhost,db.test/d?", "localhost/d?hostaddr=192.0.2.1&"]
)
def test_a_database_on_another_machine_must_show_a_certificate(named, place):
    assert named(f"postgresql://{place}user=u").options["sslmode"] == "verify-full"
    for mode in ("disable", "prefer", "require"):
        with pytest.raises(BadInput, match="without verified TLS"):
            named(f"postgresql://{place}sslmode={mode}")


def test_a_local_database_needs_no_tls_and_a_standby_is_never_read(named):
    for url in ("127.0.0.1/d?", "[::1]/d?", "/d?host=/run/postgresql&"):
        options = named(f"postgresql://{url}sslmode=disable&target_session_attrs=any").options
        assert options["target_session_attrs"] == "read-write"


def test_the_url_comes_from_a_file_as_editors_write_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ENCLAVE_STORE_URL_FILE", str(tmp_path / "url"))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "url").write_text("postgresql://u:p%40ss@localhost/d\r\n", encoding=encoding)
        assert named_database(tmp_path).options["password"] == "p@ss"
    assert named_database(tmp_path, own=True) is None
    monkeypatch.setenv("ENCLAVE_STORE_URL_FILE", f"postgresql://u:{CANARY}@localhost/d")
    with pytest.raises(BadInput, match="not a path") as failure:
        named_database(tmp_path)
    assert CANARY not in str(failure.value)


@pytest.mark.parametrize("key", ["ab" * 32, f"{'ab' * 32},{'cd' * 32}", "q6ur" * 10 + "q6s="])
def test_a_master_key_in_place_of_its_files_name_is_not_quoted(tmp_path, monkeypatch, key):
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", key)
    with pytest.raises(BadInput, match="not a path") as failure:
        MasterKeys(tmp_path).supplied()
    assert key[:16] not in str(failure.value)


def test_a_url_beside_a_sqlite_store_is_not_guessed_at(sqlite_folder):
    name_database(sqlite_folder, "postgresql://localhost/d")
    with pytest.raises(BadInput, match="holds a SQLite broker"):
        find_store(sqlite_folder)


def test_without_the_extra_the_remedy_is_named(named, monkeypatch):
    monkeypatch.setitem(sys.modules, "attest.broker.store.postgres.database", None)
    with pytest.raises(Unavailable, match=r"enclave-runner\[postgres\]"):
        named("postgresql://localhost/d")


@pytest.mark.slow
def test_a_sqlite_broker_imports_no_driver(sqlite_folder):
    code = (
        "import sys; from enclave.cli.main import main; main(sys.argv[1:]); "
        "assert not {'psycopg', 'greenlet'} & set(sys.modules)"
    )
    words = ["broker", "leases", "--dir", sqlite_folder]
    subprocess.run([sys.executable, "-c", code, *words], check=True)
