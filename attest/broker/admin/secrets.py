"""Secrets' values go in, and never come out this way."""

import msgspec

from attest.base.secret_text import secret_from_saved
from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.leases import records
from attest.broker.secrets import vault_versions
from attest.broker.secrets.sources import secret_label
from attest.broker.secrets.vault import FIELD, LABEL, Vault, VaultSource
from attest.broker.store.schema import Queries, mark_changed, put_setting
from attest.errors import BadInput
from attest.policy.keys import NAME


class SecretStatus(msgspec.Struct, frozen=True):
    agent: str
    name: str
    version: int
    changed: float
    vault_version: int | None = None  # Vault's own number, which may be lower


class SecretAdmin(AdminBase):
    @changes
    async def set_secret_source(self, source: VaultSource | None) -> None:
        """Take every value from this Vault or, with None, from the store again."""
        vault = Vault(source) if source else None
        if vault:
            await self._try_out(vault)

        def put(db: Queries) -> None:
            self.core.master.put(db, LABEL, msgspec.json.encode(source))
            put_setting(db, LABEL, "vault" if source else "store")
            mark_changed(db)
            self._record(db, "set-secret-source", url=vault and vault.url)

        await self.core.store.write(put)

    @changes
    async def set_secret(self, agent: str, name: str, value: bytes, raw: bool = False) -> int:
        """Replace the value, and return its version. The old value is not kept.

        Unless `raw`, one line of text loses its byte-order mark and its line end.
        """
        label = _label(agent, name)
        value = secret_from_saved(value, f"The secret {agent}/{name}", raw=raw)

        def put(db: Queries) -> int:
            self._require_store(db, agent, name)
            version = vault_versions.highest_number(db, agent, name) + 1
            db.run(
                "INSERT INTO secrets VALUES (?, ?, ?, ?, 1) ON CONFLICT (agent, name) DO UPDATE "
                "SET version = excluded.version, changed = excluded.changed, present = 1",
                agent,
                name,
                version,
                self.core.clock(),
            )
            self.core.master.put(db, label, value)
            self._record(db, "set-secret", agent=agent, name=name, version=version)
            return version

        return await self.core.store.write(put)

    @changes
    async def delete_secret(self, agent: str, name: str) -> None:
        label = _label(agent, name)

        def delete(db: Queries) -> None:
            self._require_store(db, agent, name)
            # The row stays, so that a version number is never used for two values.
            if not db.run(
                "UPDATE secrets SET present = 0 WHERE agent = ? AND name = ? AND present = 1",
                agent,
                name,
            ):
                raise BadInput(
                    f"There is no secret {agent}/{name}.", "See `enclave broker secret list`."
                )
            self.core.master.delete(db, label)
            self._record(db, "delete-secret", agent=agent, name=name)

        await self.core.store.write(delete)

    @reads
    async def secrets(self) -> list[SecretStatus]:
        if vault := (await self.core.store.read(self.core.settings)).vault:
            return await self._in_vault(vault)
        rows = await self.core.store.read(
            lambda db: db.all(
                "SELECT agent, name, version, changed FROM secrets WHERE present = 1 ORDER BY 1, 2"
            )
        )
        return [SecretStatus(*row) for row in rows]

    async def _in_vault(self, vault: Vault) -> list[SecretStatus]:
        listed = [
            (agent, name, found)
            for agent in await vault.children()
            for name in await vault.children(agent)
            if (found := await vault.version(agent, name))
        ]
        return await self.core.store.read(
            lambda db: [
                SecretStatus(
                    agent,
                    name,
                    vault_versions.number_of(db, agent, name, found),
                    found.created_time.timestamp(),
                    found.version,
                )
                for agent, name, found in listed
            ]
        )

    async def _try_out(self, vault: Vault) -> None:
        """A slip in the source would end every running agent at its next renewal."""
        core = self.core
        grants = (await core.store.read(core.settings)).policy.grants
        granted = {(each.agent, name) for each in grants for name in (*each.secrets, *each.relay)}
        await vault.check(sorted(granted))
        live = await core.store.read(lambda db: records.leases_live_after(db, core.lease_time(db)))
        in_use = {(each.facts.agent, name) for each in live for name in each.facts.secrets}
        for agent, name in sorted(in_use):
            if await vault.version(agent, name) is None:
                raise BadInput(
                    f"A running agent needs {agent}/{name}, which this Vault lacks.",
                    f"Check --mount and --prefix, or write it first: "
                    f"`vault kv put {vault.path(agent, name)} {FIELD}=-`.",
                )

    def _require_store(self, db: Queries, agent: str, name: str) -> None:
        if vault := self.core.settings(db).vault:
            raise BadInput(
                "This broker takes its secrets from Vault.",
                f"Change it there: `vault kv put {vault.path(agent, name)} {FIELD}=-`.",
            )


def _label(agent: str, name: str) -> str:
    return secret_label(checked(NAME, agent, "agent"), checked(NAME, name, "name"))
