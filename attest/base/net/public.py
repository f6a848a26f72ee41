"""Which addresses belong to the public Internet.

`ipaddress.is_global` differs between Python's patch releases, and takes an IPv6 address that
wraps a private IPv4 one for public, so the ranges from IANA's special-purpose registries are here.
"""

from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from attest.base.net.hosts import as_address

SPECIAL_IPV4 = [
    IPv4Network(network)
    for network in (
        "0.0.0.0/8",  # Linux takes 0.0.0.0 for this machine
        "10.0.0.0/8",
        "100.64.0.0/10",  # carriers' NAT, overlay networks, a cloud's metadata service
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's service for a virtual machine's agent
        "169.254.0.0/16",  # link-local, with most clouds' metadata services
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",  # multicast, reserved and broadcast
    )
]
GLOBAL_IPV6 = IPv6Network("2000::/3")
SPECIAL_IPV6 = [
    IPv6Network("2001::/23"),  # protocols' own, with Teredo
    IPv6Network("2001:db8::/32"),
    IPv6Network("3fff::/20"),
]
_NAT64 = IPv6Network("64:ff9b::/96")


@lru_cache(maxsize=1024)
def is_public(text: str) -> bool:
    """Whether `text` is an IP address of the public Internet."""
    address = as_address(text)
    if address is None:
        return False
    if not isinstance(address, IPv4Address):
        wrapped = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if wrapped is None:
            return address in GLOBAL_IPV6 and not any(address in net for net in SPECIAL_IPV6)
        address = wrapped
    return not any(address in network for network in SPECIAL_IPV4)
