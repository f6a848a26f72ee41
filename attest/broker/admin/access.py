"""Admin credentials, and the key that signs result tokens."""

import os
from typing import Any, ClassVar, get_args

from attest.broker.admin.base import AdminBase, changes_store, checked, reads_store
from attest.broker.store import access
from attest.broker.store.schema import Queries
from attest.broker.token_key import Algorithm, new_token_key
from attest.client.connection import IssuedFile
from attest.errors import BadInput
from attest.evidence.messages import Word
from attest.evidence.shapes import NAME


class AdminCredential(IssuedFile, frozen=True, kw_only=True):
    """What the admin listener asks of a caller. The store has only the token's hash."""

    name: str
    token: Word

    DESCRIPTION: ClassVar = "admin credential", "enclave broker credential add"

    def __repr__(self) -> str:
        return f"AdminCredential(name={self.name!r})"


class AccessAdmin(AdminBase):
    """Who may administer the broker, and the key that signs its tokens."""

    @changes_store
    def add_credential(self, db: Queries, name: str, *, read_only: bool = False) -> AdminCredential:
        """Make a credential for the admin listener. Its token cannot be read again."""
        token = os.urandom(32).hex()
        new = access.CredentialStatus(checked(NAME, name, "name"), read_only, self.core.clock())
        if not access.add_credential(db, new, token):
            raise BadInput(f"There is a credential named {name}.", "Remove it first.")
        self._record(db, "add-credential", name=name, read_only=read_only)
        return AdminCredential(identity=self.core.identity, name=name, token=token)

    @changes_store
    def remove_credential(self, db: Queries, name: str) -> None:
        """Withdraw a credential, from its next request on."""
        if not access.remove_credential(db, checked(NAME, name, "name")):
            remedy = "See `enclave broker credential list`."
            raise BadInput(f"There is no credential named {name}.", remedy)
        self._record(db, "remove-credential", name=name)

    @reads_store
    def credentials(self, db: Queries) -> list[access.CredentialStatus]:
        """Every credential's name and access."""
        return access.list_credentials(db)

    @changes_store
    def rotate_token_key(
        self, db: Queries, *, withdraw_old: bool = False, algorithm: Algorithm | None = None
    ) -> str:
        """Return the new key's id. `withdraw_old` voids the tokens that are already out.

        The algorithm stays as it is, unless one is named.
        """
        core = self.core
        algorithm = algorithm or core.settings(db).token_key.algorithm
        if algorithm not in get_args(Algorithm):
            raise BadInput("That is no algorithm for result tokens.", "Choose ES256 or RS256.")
        key_id = new_token_key(db, core.master, core.clock(), algorithm, overlap=not withdraw_old)
        about = {"new": key_id, "withdraw_old": withdraw_old, "algorithm": algorithm}
        self._record(db, "rotate-token-key", **about)
        return key_id

    @reads_store
    def token_keys(self, db: Queries) -> dict[str, Any]:
        """The JSON Web Key Set."""
        return access.key_set(db, self.core.clock())
