"""A broker's folder, and making one."""

import asyncio
import fcntl
import functools
import os
import sqlite3
import time
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.certificates import Credential
from attest.base.files import sync_folder, write_whole
from attest.broker.audit import AuditLog, Head
from attest.broker.core import root_label
from attest.broker.store.access import add_policy
from attest.broker.store.encryption import KEY_BYTES, MasterKeys, private_bytes, save_keys
from attest.broker.store.hosts import add_tpm_root
from attest.broker.store.leases import void_challenges
from attest.broker.store.location import STORE_FILE, named_database
from attest.broker.store.platforms import SOURCE_LABEL, CollateralTable
from attest.broker.store.schema import Queries, T, migrate
from attest.broker.store.sqlite import Connection, SqliteStore
from attest.broker.token_key import new_token_key
from attest.collateral import CollateralCache
from attest.collateral.cache import Source
from attest.errors import BadInput
from attest.identity import BrokerIdentity
from attest.policy.edit import EMPTY_POLICY
from attest.sgx import INTEL_ROOT, Collateral
from attest.wire.keys import CURVE, to_jwk

if TYPE_CHECKING:
    from attest.broker.store.postgres.database import Database

IDENTITY_FILE = "identity.json"
VENDORS_FILE = "simulation.json"
_CA_LIFETIME = timedelta(days=20 * 365)


class Simulation(NamedTuple):
    """The roots that a simulated broker trusts, in place of Intel's and any TPM vendor's."""

    sgx_root: bytes
    collateral: Collateral
    tpm_root: bytes
    vendors: bytes = b""  # opaque here; kept in the folder for whoever makes simulated hosts
    other_roots: Mapping[str, bytes] = {}  # of the other kinds of TEE, by name


def local_actor() -> str:
    """Who made a change on the broker's own machine, where the folder is the credential."""
    return f"local:uid={os.getuid()}"


def init_broker(
    folder: Path, *, simulation: Simulation | None, own_key: bool = False
) -> BrokerIdentity:
    """Make a broker. Whether it is simulated can never change afterwards."""
    with new_store(folder, named_database(folder, own=own_key)) as path:
        if (folder / IDENTITY_FILE).exists():  # of a broker whose store is elsewhere
            raise _taken(folder)
        master = MasterKeys(folder, own_key=own_key)
        if not master.supplied() and not master.own():
            save_keys(master.own_file, [os.urandom(KEY_BYTES)])
        with closing(Connection(path)) as db:
            db.begin()
            identity = _populate(db, master, simulation)
            db.prepare_commit()
            db.raw.commit()
        if simulation:
            run_apart(_add_collateral(path, simulation))
            if simulation.vendors:
                write_whole(folder / VENDORS_FILE, simulation.vendors, 0o600)
    write_whole(folder / IDENTITY_FILE, identity.to_json())
    return identity


def run_apart(coroutine: Coroutine[object, object, T]) -> T:
    """Wait for it from a plain function, whose caller may be inside an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


@contextmanager
def new_store(folder: Path, database: "Database | None") -> Iterator[Path]:
    """Yield an empty file. If the block succeeds it fills `database`, or else is the store."""
    if database:
        from attest.broker.store.postgres import copying

        run_apart(copying.in_bulk(database, copying.require_empty))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise BadInput(f"Cannot create {folder}: {error.strerror}.", "Choose another.") from None
    partial = folder / f".{os.urandom(6).hex()}.partial"
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for abandoned in folder.glob(f".{'[0-9a-f]' * 12}.partial*"):  # by a killed process
            abandoned.unlink()
        # A log left by an earlier store would be replayed into the new one.
        if any(folder.glob(f"{STORE_FILE}*")):
            raise _taken(folder)
        partial.touch(0o600, exist_ok=False)
        yield partial
        if database:
            with closing(Connection(partial)) as made:
                upload = functools.partial(copying.upload, made)
                run_apart(copying.in_bulk(database, upload, write=True))
        else:
            partial.rename(folder / STORE_FILE)
            sync_folder(folder)
    except (OSError, sqlite3.Error) as error:
        raise BadInput(
            f"Cannot make a store in {folder}: {error}.", "Check that it is writable and has room."
        ) from None
    finally:
        os.close(lock)
        for leftover in folder.glob(f"{partial.name}*"):
            leftover.unlink()


def _taken(folder: Path) -> BadInput:
    return BadInput(
        f"{folder} already holds a broker.", "Use it, or name another folder with --dir."
    )


def _populate(db: Queries, master: MasterKeys, simulation: Simulation | None) -> BrokerIdentity:
    now = time.time()
    label = "simulated broker" if simulation else "broker"
    subject = f"enclave-runner {label} {os.urandom(4).hex()}"
    ca = Credential.create(subject, ca=True, not_after=datetime.now(UTC) + _CA_LIFETIME)
    statement_key, relay_key = ec.generate_private_key(CURVE), ec.generate_private_key(CURVE)
    identity = BrokerIdentity(
        simulated=simulation is not None,
        ca=ca.certificate_pem,
        statement_key=to_jwk(statement_key.public_key()),
        relay_key=to_jwk(relay_key.public_key()),
    )
    migrate(db, 0)
    master.switch(db, (master.supplied() or master.own())[0])
    for name, value in {
        "identity": identity.to_json(),
        root_label("sgx"): simulation.sgx_root if simulation else INTEL_ROOT,
        SOURCE_LABEL: msgspec.json.encode(Source()),
        "key/ca": ca.to_pem().encode(),
        "key/statement": private_bytes(statement_key),
        "key/relay": private_bytes(relay_key),
    }.items():
        master.put(db, name, value)
    new_token_key(db, master, now)
    add_policy(db, 1, EMPTY_POLICY, local_actor(), now)
    if simulation:
        add_tpm_root(db, simulation.tpm_root)
        for tee, root in simulation.other_roots.items():
            master.put(db, root_label(tee), root)
    void_challenges(db, master)
    audit = AuditLog(statement_key, lambda: now)
    audit.advance(db, Head())
    details = {"broker": identity.fingerprint, "simulated": identity.simulated}
    audit.append(db, local_actor(), "init", details)
    return identity


async def _add_collateral(path: Path, simulation: Simulation) -> None:
    async with aclosing(SqliteStore.open(path)) as store:
        cache = CollateralCache(CollateralTable(store, "sgx"), root=simulation.sgx_root)
        await cache.add(simulation.collateral, datetime.now(UTC))
