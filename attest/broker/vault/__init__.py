"""Vault as the source of secrets' values, laid out as docs/reference/storage.md says."""

from attest.broker.vault.kv import FIELD, Vault, Version
from attest.broker.vault.source import LABEL, AppRole, Kubernetes, VaultSource

__all__ = ["FIELD", "LABEL", "AppRole", "Kubernetes", "Vault", "VaultSource", "Version"]
