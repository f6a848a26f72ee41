"""Opening a broker."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from attest.base.net.proxy import Proxy
from attest.broker.admin import Admin
from attest.broker.core import Clock, Core, root_label
from attest.broker.folder import local_actor
from attest.broker.secrets import ConfiguredSecrets, SecretSource
from attest.broker.store.encryption import KEY_BYTES, MasterKeys, digest, key_id, save_keys
from attest.broker.store.location import find_store, store_path
from attest.broker.store.schema import (
    Queries,
    Store,
    is_outdated,
    mark_changed,
    require_in_use,
    setting,
    upgrade,
)
from attest.broker.store.sqlite import SqliteStore
from attest.broker.store.upkeep import WriteProbe, sweep
from attest.errors import BadInput, Unavailable
from attest.identity import BrokerIdentity


class Broker(Admin):
    """An open broker. Its admin methods act as the owner on this machine."""

    def __init__(self, core: Core, secrets: SecretSource) -> None:
        super().__init__(core, local_actor())
        self.secret_source = secrets
        self.draining = False
        self._writes = WriteProbe(core.store)

    @property
    def identity(self) -> BrokerIdentity:
        """What bundles pin: the contents of identity.json."""
        return self.core.identity

    async def health(self) -> dict[str, bool]:
        """Raise Unavailable unless it can take new work."""
        if self.draining:
            raise Unavailable("The broker is stopping.")
        await self.core.store.read(self.core.settings)
        await self._writes.require_writable()
        return {"ok": True, "simulated": self.identity.simulated}

    async def liveness(self) -> dict[str, bool]:
        """Raise Unavailable only for what a restart may mend, and so not for a store that fails."""
        self._writes.require_moving()
        return {"ok": True}

    async def tidy(self) -> None:
        """Forget expired nonces, tokens, keys and leases. `serve` calls this by itself."""

        def work(db: Queries) -> None:
            self.core.lease_clock.save(db)
            sweep(db, self.core.master, self.core.clock(), self.core.lease_time(db))

        await self.core.store.write(work)
        await self.core.refusals.flush()

    async def note_clock_step(self) -> None:
        """Tell other processes if the date has been set. `serve` calls this by itself."""
        if await self.core.store.read(self.core.lease_clock.has_stepped):
            await self.core.store.write(self.core.lease_clock.save)

    async def trust_simulated_root(self, tee: str, root: bytes) -> None:
        """Give a simulated broker its first root for a TEE."""

        def add(db: Queries) -> None:
            master, label = self.core.master, root_label(tee)
            if not self.identity.simulated:
                raise BadInput("A broker for hardware trusts only the vendors' own roots.")
            if not master.has(db, label):
                master.put(db, label, root)
                mark_changed(db)
                self._record(db, "trust-simulated-root", tee=tee, sha256=digest(root))
            elif master.get(db, label) != root:
                raise BadInput(f"The broker has a root for {tee} already, which cannot change.")

        await self.core.store.write(add)

    async def rotate_master_key(self) -> tuple[str, Path | None]:
        """Seal the store under the first supplied key, or else under a new one in the folder.

        Return the key's id, and the file to which the folder's former key has moved.
        """
        master = self.core.master
        supplied = master.supplied()
        if not supplied and not isinstance(self.core.store, SqliteStore):
            raise BadInput(
                "A new key that was made here would be unknown to the other replicas.",
                "Supply NEW,OLD to every replica and to this command.",
            )
        new = supplied[0] if supplied else os.urandom(KEY_BYTES)

        def switch(db: Queries) -> None:
            old = setting(db, "master-key")
            if old == key_id(new):
                raise BadInput(
                    "The store already uses the first key that is supplied.",
                    "Put the new key first, and the old one after it.",
                )
            if not supplied:  # on disk before the store needs it, so that a crash loses neither
                save_keys(master.own_file, [new, *master.own()])
            master.switch(db, new)
            self._record(db, "rotate-master-key", old=old, new=key_id(new))

        def retire(db: Queries) -> Path | None:
            # Inside a write, so that no other rotation can come between the look and the change.
            in_use, own = setting(db, "master-key"), master.own()
            if not (former := [key for key in own if key_id(key) != in_use]):
                return None
            retired = master.own_file.with_name(f"retired-{key_id(former[0])}.key")
            save_keys(retired, former)
            if kept := [key for key in own if key not in former]:
                save_keys(master.own_file, kept)
            else:
                master.own_file.unlink()
            return retired

        await self.core.store.write(switch)
        return key_id(new), await self.core.store.write(retire)


@asynccontextmanager
async def open_broker(
    folder: Path,
    *,
    scratch: bool = False,
    secrets: SecretSource | None = None,
    clock: Clock | None = None,
    own_key: bool = False,
    proxy: Proxy | None = None,
) -> AsyncIterator[Broker]:
    """With `scratch`, work on a copy of the store in memory, and leave the folder as it was.

    With `own_key`, ignore any master key or store that the environment supplies.
    """
    place = store_path(folder) if scratch else find_store(folder, own=own_key)
    if isinstance(place, Path):
        store: Store = SqliteStore.open(place, scratch=scratch)
    else:
        from attest.broker.store.postgres.copying import open_postgres

        store = await open_postgres(place)
    async with aclosing(store):
        if await store.read(is_outdated):
            await store.write(upgrade)
        master = MasterKeys(folder, own_key=own_key)
        date = clock or store.clock
        core = await store.read(lambda db: Core(store, db, master, date, scratch=scratch))
        await store.read(require_in_use)
        core.proxy = proxy
        yield Broker(core, ConfiguredSecrets(core) if secrets is None else secrets)
