"""Relayed secrets: the token that an agent holds instead, and the rule for spending one."""

import os
import re

import msgspec

TOKEN = re.compile("enclave-lease-[0-9a-f]{64}")


def new_token() -> str:
    """A lease token. It is random, so it reveals nothing about the lease or the secret."""
    return f"enclave-lease-{os.urandom(32).hex()}"


class RelayRule(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Where a relayed secret may be spent. A manifest proposes this, and the policy decides."""

    host: str  # one canonical name
    port: int = 443
    allow: tuple[str, ...]  # "METHOD /path"; see attest.base.net.calls
    header: str | None = None  # None admits the usual headers for a key
    max_requests: int | None = None
    max_bytes: int | None = None  # of bodies, in both directions
    ca: str | None = None  # PEM; trusted for the upstream, in place of the system's roots
    private: bool = False

    @property
    def authority(self) -> str:
        return self.host if self.port == 443 else f"{self.host}:{self.port}"

    @property
    def summary(self) -> str:
        """All that it allows, for an owner to review."""
        terms = [
            f"{self.authority}, for {', '.join(self.allow) or 'no call'}",
            self.header and f"in {self.header}",
            self.max_requests is not None and f"up to {self.max_requests:,} requests",
            self.max_bytes is not None and f"up to {self.max_bytes:,} bytes",
            self.ca and "under the manifest's CA",
            self.private and "private addresses too",
        ]
        return "; ".join(term for term in terms if isinstance(term, str))
