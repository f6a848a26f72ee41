"""Where the owner's brokers and relays listen."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from attest.errors import BadInput

Address = tuple[str, int]

NETWORK_PATIENCE = 60.0  # seconds


def patience_for(hosts: Iterable[str]) -> float:
    """How long to wait for a way to these hosts. A pod's network can come up after the pod."""
    return 0.0 if all(map(_is_loopback, hosts)) else NETWORK_PATIENCE


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def parse_broker_url(url: str, what: str = "broker") -> Address:
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        extras = parts.path.strip("/") or parts.query or parts.fragment or parts.username
        if parts.scheme == "https" and parts.hostname and parts.port != 0 and not extras:
            return parts.hostname, parts.port or 443
    except ValueError:
        pass
    raise BadInput(
        f"--{what} is not a {what}'s address.", "Write it as https://HOST:PORT, with nothing else."
    )
