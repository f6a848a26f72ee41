"""Admin credentials, and the key that signs result tokens."""

import os
from pathlib import Path
from typing import Any

import msgspec

from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.core import digest
from attest.broker.leases import results
from attest.broker.store.schema import Queries
from attest.client import connection
from attest.errors import BadInput
from attest.evidence.messages import Word
from attest.identity import BrokerIdentity
from attest.policy.keys import NAME


class AdminCredential(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = connection.FORMAT
    identity: BrokerIdentity
    name: str
    token: Word  # the store has only its hash

    def __repr__(self) -> str:
        return f"AdminCredential(name={self.name!r})"

    def to_json(self) -> bytes:
        return connection.issued_json(self)

    @classmethod
    def load(cls, path: Path) -> "AdminCredential":
        return connection.load_issued(
            path, cls, "admin credential", "enclave broker credential add"
        )


class CredentialStatus(msgspec.Struct, frozen=True):
    name: str
    read_only: bool
    created: float


class AccessAdmin(AdminBase):
    @reads
    async def identify(self) -> BrokerIdentity:
        return self.core.identity

    @changes
    async def add_credential(self, name: str, *, read_only: bool = False) -> AdminCredential:
        checked(NAME, name, "name")
        token = os.urandom(32).hex()

        def add(db: Queries) -> None:
            if db.one("SELECT 1 FROM credentials WHERE name = ?", name):
                raise BadInput(f"There is a credential named {name}.", "Remove it first.")
            row = (name, digest(token), int(read_only), self.core.clock())
            db.run("INSERT INTO credentials VALUES (?, ?, ?, ?)", *row)
            self._record(db, "add-credential", name=name, read_only=read_only)

        await self.core.store.write(add)
        return AdminCredential(identity=self.core.identity, name=name, token=token)

    @changes
    async def remove_credential(self, name: str) -> None:
        checked(NAME, name, "name")

        def remove(db: Queries) -> None:
            if not db.run("DELETE FROM credentials WHERE name = ?", name):
                raise BadInput(
                    f"There is no credential named {name}.", "See `enclave broker credential list`."
                )
            self._record(db, "remove-credential", name=name)

        await self.core.store.write(remove)

    @reads
    async def credentials(self) -> list[CredentialStatus]:
        rows = await self.core.store.read(
            lambda db: db.all("SELECT name, read_only, created FROM credentials ORDER BY name")
        )
        return [CredentialStatus(name, bool(limited), created) for name, limited, created in rows]

    @changes
    async def rotate_token_key(self, *, withdraw_old: bool = False) -> str:
        """Return the new key's id. `withdraw_old` voids the tokens that are already out."""

        def rotate(db: Queries) -> str:
            core = self.core
            key_id = results.new_token_key(db, core.master, core.clock(), overlap=not withdraw_old)
            self._record(db, "rotate-token-key", new=key_id, withdraw_old=withdraw_old)
            return key_id

        return await self.core.store.write(rotate)

    @reads
    async def token_keys(self) -> dict[str, Any]:
        """The JSON Web Key Set."""
        return await self.core.store.read(lambda db: results.key_set(db, self.core.clock()))
