"""Moved to attest.net.hosts."""

from attest.net.hosts import as_address, as_name, canonical_host, patterns_for

__all__ = ["as_address", "as_name", "canonical_host", "patterns_for"]
