"""`--connect-to`: where an allowed host really is. It allows nothing new."""

import re
from collections.abc import Sequence

import msgspec

from attest.base.net.hosts import canonical_host, patterns_for
from attest.errors import BadInput

_HALF = r"(\[[^\]]*\]|[^:\[\]]*):([0-9]{0,5})"


class ConnectTo(msgspec.Struct, frozen=True):
    """As in curl: None matches anything on the left, and keeps the original on the right."""

    host: str | None
    port: int | None
    to_host: str | None
    to_port: int | None

    @classmethod
    def parse(cls, text: str) -> "ConnectTo":
        match = re.fullmatch(f"{_HALF}:{_HALF}", text.strip())
        if not match or any(port and not 0 < int(port) < 65536 for port in match.group(2, 4)):
            raise BadInput(
                f"--connect-to {text[:600]!r} is not HOST:PORT:HOST:PORT with ports 1 to 65535.",
                "Write it like api.example.com:443:127.0.0.1:8443, with IPv6 in brackets.",
            )
        host, port, to_host, to_port = match.groups()
        star = "*." if host.startswith("*.") else ""
        return cls(
            star + canonical_host(host.removeprefix(star)) if host else None,
            int(port) if port else None,
            canonical_host(to_host) if to_host else None,
            int(to_port) if to_port else None,
        )

    def matches(self, host: str, port: int) -> bool:
        return self.port in (None, port) and self.host in (None, *patterns_for(host))


def destination(routes: Sequence[ConnectTo], host: str, port: int) -> tuple[str, int, bool]:
    """Where to connect, and whether the operator chose that host, which may then be private."""
    for route in routes:
        if route.matches(host, port):
            return route.to_host or host, route.to_port or port, route.to_host is not None
    return host, port, False
