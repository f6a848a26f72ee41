"""The tests' own PostgreSQL server, and `pytest --store postgres`, which puts brokers in it."""

import itertools
import os
import pwd
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from attest.broker.folder import run_apart
from attest.broker.store.location import STORE_FILE, URL_FILE, named_database
from attest.broker.store.sqlite import Connection

_chosen = []  # the cluster, during a pass on PostgreSQL


def program(name):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")) or [shutil.which(name)]
    return found[-1] or pytest.skip("PostgreSQL is not installed; .ci/run installs it")


def lasting_port():
    """Free, and below those that the kernel hands out, so that it is still free after a restart."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", random.randrange(20000, 32000))) as s,
        ):
            return s.getsockname()[1]


class Cluster:
    """In a scratch folder, on loopback. Brokers log in by password, with no special rights."""

    def __init__(self, *, durable=True):
        self.password = f"canary-{os.urandom(8).hex()}"
        self.settings = {"fsync": "on" if durable else "off", "shared_buffers": "64MB"}
        self._names = (f"broker{number}" for number in itertools.count())
        self._process, self._user = None, {}
        if os.getuid() == 0:  # PostgreSQL will not run as root
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        initdb, self.port = program("initdb"), lasting_port()
        self.folder = Path(tempfile.mkdtemp(prefix="enclave-pg-"))
        try:
            self.hand_over(self.folder)
            words = ["-D", "data", "-U", "root", "-E", "UTF8", "--no-locale", "--no-sync"]
            words += ["--auth-local=trust", "--auth-host=scram-sha-256"]
            assert self._spawn(initdb, *words).wait() == 0, self.log
            self.start()
            self.administer(f"CREATE ROLE broker LOGIN PASSWORD '{self.password}'")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def hand_over(self, path):
        if self._user:
            os.chown(path, self._user["user"], self._user["group"])

    def start(self):
        where = {"listen_addresses": "127.0.0.1", "unix_socket_directories": self.folder}
        settings = where | {"port": self.port} | self.settings
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._process = self._spawn(program("postgres"), "-D", "data", *options)
        while True:
            assert self._process.poll() is None, self.log
            with suppress(OSError):
                lines = (self.folder / "data/postmaster.pid").read_text().split()
                if lines[:1] == [str(self._process.pid)] and lines[-1] == "ready":
                    return
            time.sleep(0.02)

    def crash(self):
        """No checkpoint and no goodbye: the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def administer(self, statement, database="postgres"):
        import psycopg

        where = {"host": str(self.folder), "port": self.port, "user": "root", "dbname": database}
        with psycopg.connect(**where, autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        """An empty one's URL."""
        self.administer(f"CREATE DATABASE {(name := next(self._names))} OWNER broker {options}")
        return f"postgresql://broker:{self.password}@127.0.0.1:{self.port}/{name}"

    def adopt(self, folder):
        """Put a broker's store in a new database, with no record of a move."""
        from attest.broker.store.postgres.copying import in_bulk, upload

        name_database(folder, self.new_database())
        with closing(Connection(folder / STORE_FILE)) as source:
            run_apart(in_bulk(named_database(folder), lambda db: upload(source, db), write=True))
        for path in folder.glob(f"{STORE_FILE}*"):
            path.unlink()
        return folder

    def _spawn(self, *command):
        with open(self.folder / "log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.folder, env={}, **streams, **self._user)


@contextmanager
def choosing(cluster):
    _chosen.append(cluster)
    try:
        yield
    finally:
        _chosen.pop()


def name_database(folder, url):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / URL_FILE).touch(0o600)
    (folder / URL_FILE).write_text(url)


def on_chosen_store(folder):
    """A folder that holds a SQLite broker, or is about to get a broker, as this pass wants it."""
    if _chosen and (folder / STORE_FILE).exists():
        _chosen[-1].adopt(folder)
    elif _chosen:
        name_database(folder, _chosen[-1].new_database())
    return folder


def is_postgres(folder):
    return (folder / URL_FILE).exists()


def sql(folder, statement, *parameters):
    """Go behind the broker's back, on either store."""
    if not is_postgres(folder):
        with closing(sqlite3.connect(folder / STORE_FILE, isolation_level=None)) as db:
            return db.execute(statement, parameters).fetchall()
    from attest.broker.store.postgres.copying import in_bulk

    return run_apart(
        in_bulk(named_database(folder), lambda db: db.all(statement, *parameters), write=True)
    )


def stored_bytes(folder):
    """What a thief of the database's disk would have."""
    if not is_postgres(folder):
        return b"".join(path.read_bytes() for path in folder.glob(f"{STORE_FILE}*"))
    _chosen[-1].administer("CHECKPOINT")
    paths = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid >= 16384"  # not the system's
    data = _chosen[-1].folder / "data"
    return b"".join((data / path).read_bytes() for (path,) in sql(folder, paths))
