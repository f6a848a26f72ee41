"""Which Vault the broker asks, and how it proves who it is. The store keeps this encrypted."""

import re

import msgspec

from attest.errors import BadInput
from attest.evidence.messages import NAME_PATTERN

LABEL = "secret-source"
# The broker's own environment names the file. If an admin could, one could send any file to a URL.
TOKEN_FILE_VARIABLE = "ENCLAVE_VAULT_JWT_FILE"  # noqa: S105


class AppRole(msgspec.Struct, frozen=True, kw_only=True, tag="approle"):
    """A login with a role's id and a secret id."""

    role_id: str
    secret_id: str
    mount: str = "approle"

    def __repr__(self) -> str:
        return f"AppRole(mount={self.mount!r})"


class Kubernetes(msgspec.Struct, frozen=True, kw_only=True, tag="kubernetes"):
    """A login with the token of the broker's service account."""

    role: str
    mount: str = "kubernetes"


class VaultSource(msgspec.Struct, frozen=True, kw_only=True):
    """Where a Vault is, and either the broker's token for it or a way to log in."""

    url: str
    token: str = ""
    login: AppRole | Kubernetes | None = None
    mount: str = "secret"
    prefix: str = "enclave"
    ca: str | None = None  # PEM, in place of the system's roots

    def __repr__(self) -> str:
        return f"VaultSource(url={self.url!r})"

    def check(self) -> None:
        """Raise BadInput for what could not stand in a request."""
        paths = [self.mount, self.prefix, *([self.login.mount] if self.login else [])]
        if not all(re.fullmatch(rf"{NAME_PATTERN}(/{NAME_PATTERN})*", path) for path in paths):
            raise BadInput("That is not a path in Vault.", "Write it like secret, or team/agents.")
        if self.login and self.token:
            raise BadInput("Vault needs a token or a login, and not both.", "Give one.")
        if not (self.login or is_token(self.token)):
            raise BadInput("That is not a Vault token.", "Pipe in the token, and nothing else.")


def is_token(text: str) -> bool:
    """Whether the text can stand in a header."""
    return bool(re.fullmatch(r"[!-~]+", text))
