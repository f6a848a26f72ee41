"""Where the owner's brokers and relays listen."""

from collections.abc import Iterable

from attest.base.net.hosts import as_address
from attest.base.net.urls import parse_url

NETWORK_WAIT_SECONDS = 60.0


def network_wait(hosts: Iterable[str]) -> float:
    """Seconds to wait for a route to these hosts. A pod's network can come up after the pod."""
    return 0.0 if all(map(_is_loopback, hosts)) else NETWORK_WAIT_SECONDS


def _is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost"


def parse_broker_url(url: str, what: str = "broker") -> tuple[str, int]:
    """The host and port in the value of `--broker`, or of the option that `what` names."""
    server = parse_url(url, f"The address in --{what}")
    return server.host, server.port
