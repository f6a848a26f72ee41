"""Secrets' values go in, and never come out this way."""

import msgspec

from attest.base.secret_text import secret_from_saved
from attest.broker.admin.base import AdminBase, changes, changes_store, checked, reads
from attest.broker.secrets import highest_number, number_of
from attest.broker.store import secrets
from attest.broker.store.leases import leases_live_after
from attest.broker.store.schema import Queries, mark_changed, put_setting
from attest.broker.store.secrets import SecretStatus
from attest.broker.vault import FIELD, LABEL, Vault, VaultSource, Version
from attest.errors import BadInput
from attest.evidence.shapes import NAME


class SecretAdmin(AdminBase):
    """Secrets' values, and where they come from."""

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

    @changes_store
    def set_secret(
        self, db: Queries, agent: str, name: str, value: bytes, raw: bool = False
    ) -> int:
        """Replace the value, and return its version. The old value is not kept.

        Unless `raw`, one line of text loses its byte-order mark and its line end.
        """
        self._require_storable(db, agent, name)
        value = secret_from_saved(value, f"The secret {agent}/{name}", raw=raw)
        version = highest_number(db, agent, name) + 1
        new = SecretStatus(agent, name, version, self.core.clock())
        secrets.put_secret(db, self.core.master, new, value)
        self._record(db, "set-secret", agent=agent, name=name, version=version)
        return version

    @changes_store
    def delete_secret(self, db: Queries, agent: str, name: str) -> None:
        """Erase the value. Agents that hold it stop at their next renewal."""
        self._require_storable(db, agent, name)
        if secrets.secret_version(db, agent, name) is None:
            remedy = "See `enclave broker secret list`."
            raise BadInput(f"There is no secret {agent}/{name}.", remedy)
        secrets.erase_secret(db, self.core.master, agent, name)
        self._record(db, "delete-secret", agent=agent, name=name)

    @reads
    async def secrets(self) -> list[SecretStatus]:
        """The names and versions of the secrets that have a value."""
        if (vault := (await self.core.store.read(self.core.settings)).vault) is None:
            return await self.core.store.read(secrets.list_secrets)
        listed = [
            (agent, name, found)
            for agent in await vault.children()
            for name in await vault.children(agent)
            if (found := await vault.version(agent, name))
        ]

        def status(db: Queries, agent: str, name: str, found: Version) -> SecretStatus:
            number, changed = number_of(db, agent, name, found), found.created_time.timestamp()
            return SecretStatus(agent, name, number, changed, found.version)

        return await self.core.store.read(lambda db: [status(db, *each) for each in listed])

    async def _try_out(self, vault: Vault) -> None:
        """Test the source first: a mistake in it would end every agent at its next renewal."""
        core = self.core
        grants = (await core.store.read(core.settings)).policy.grants
        granted = {(each.agent, name) for each in grants for name in (*each.secrets, *each.relay)}
        await vault.check(sorted(granted))
        live = await core.store.read(lambda db: leases_live_after(db, core.lease_time(db)))
        in_use = {(each.facts.agent, name) for each in live for name in each.facts.secrets}
        for agent, name in sorted(in_use):
            if await vault.version(agent, name) is None:
                raise BadInput(
                    f"A running agent needs {agent}/{name}, which this Vault lacks.",
                    f"Check --mount and --prefix, or write it first: "
                    f"`vault kv put {vault.path(agent, name)} {FIELD}=-`.",
                )

    def _require_storable(self, db: Queries, agent: str, name: str) -> None:
        agent, name = checked(NAME, agent, "agent"), checked(NAME, name, "name")
        if vault := self.core.settings(db).vault:
            raise BadInput(
                "This broker takes its secrets from Vault.",
                f"Change it there: `vault kv put {vault.path(agent, name)} {FIELD}=-`.",
            )
