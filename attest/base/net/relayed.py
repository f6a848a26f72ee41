"""Relayed secrets: the token that an agent holds instead, and the rule for spending one."""

import os
import re
from urllib.parse import urlsplit

import msgspec

TOKEN = re.compile("enclave-lease-[0-9a-f]{64}")


def new_token() -> str:
    """A lease token. It is random, so it reveals nothing about the lease or the secret."""
    return f"enclave-lease-{os.urandom(32).hex()}"


def period_text(seconds: float) -> str:
    """A duration in the largest unit that divides it, such as "30d"."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.12g}s"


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
    # What the secret is. See attest.relay.credentials.
    kind: str = "key"
    query: str | None = None  # the parameter that carries a key
    user: str | None = None  # None leaves Basic's user name to the agent
    region: str | None = None
    service: str | None = None
    permit: tuple[str, ...] = ()  # AWS actions and headers that are refused unless they are here
    token_url: str | None = None
    token_ca: str | None = None  # as `ca` and `private`, for the host of `token_url`
    token_private: bool = False
    client_id: str | None = None
    client_auth: str = "post"
    scope: str | None = None
    subject: str | None = None
    # What the key may buy. See attest.relay.meaning.
    models: tuple[str, ...] | None = None
    max_tokens: int | None = None
    context_window: int | None = None  # tokens
    per: float | None = None  # seconds after which the budgets renew
    tools: tuple[str, ...] | None = None
    approve: tuple[str, ...] = ()  # "METHOD /path", or "tool NAME"
    approve_within: float | None = None  # seconds

    @property
    def authority(self) -> str:
        return self.host if self.port == 443 else f"{self.host}:{self.port}"

    @property
    def counts_tokens(self) -> bool:
        """Whether the relay meters its calls."""
        return self.models is not None or self.max_tokens is not None

    @property
    def token_endpoint(self) -> "RelayRule | None":
        """The one call with which the relay gets access tokens, and what it trusts for that."""
        if not self.token_url:
            return None
        url = urlsplit(self.token_url)
        return RelayRule(
            host=url.hostname or "",
            port=url.port or 443,
            allow=(f"POST {url.path}",),
            ca=self.token_ca,
            private=self.token_private,
        )

    @property
    def hosts(self) -> set[str]:
        """Those for which the agent reaches the relay."""
        return {rule.host for rule in (self, self.token_endpoint) if rule}

    @property
    def identity(self) -> str:
        """As whom the secret is spent, in words. It is empty for a static key."""
        terms = [
            self.kind != "key" and self.kind,
            self.user is not None and f"as the user {self.user!r}",
            self.service and f"signed for {self.service} in {self.region}",
            self.client_id and f"as the client {self.client_id!r}",
            self.subject and f"acting as {self.subject}",
            self.scope and f"with the scope {self.scope!r}",
        ]
        return " ".join(term for term in terms if isinstance(term, str))

    @property
    def summary(self) -> str:
        """All that it allows, for an owner to review."""
        terms = [
            f"{self.authority}, for {', '.join(self.allow) or 'no call'}",
            self.permit and f"also {', '.join(self.permit)}",
            self.identity or None,
            self.token_url and f"tokens from {self.token_url}",
            self.client_auth != "post" and "asked for with HTTP Basic",
            self.token_ca and "that host under the manifest's CA",
            self.token_private and "that host at private addresses too",
            self.header and f"in {self.header}",
            self.query and f"in the query parameter {self.query}",
            self.max_requests is not None and f"up to {self.max_requests:,} requests",
            self.max_bytes is not None and f"up to {self.max_bytes:,} bytes",
            self.max_tokens is not None and f"up to {self.max_tokens:,} tokens",
            self.per and f"renewed every {period_text(self.per)}",
            self.models is not None and f"models: {', '.join(self.models) or 'none'}",
            self.context_window and f"a context window of {self.context_window:,} tokens",
            self.tools is not None and f"tools: {', '.join(self.tools) or 'none'}",
            self.approve and f"the owner approves {', '.join(self.approve)}",
            self.approve_within and f"within {period_text(self.approve_within)}",
            self.ca and "under the manifest's CA",
            self.private and "private addresses too",
        ]
        return "; ".join(term for term in terms if isinstance(term, str))
