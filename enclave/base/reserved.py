"""The addresses in a jail that are the gateway's own, and the rules that would clash with them."""

from ipaddress import IPv4Address, IPv4Network

from attest.base.net.hosts import as_address
from attest.errors import BadInput
from enclave.contract.layout import BROKER_ADDRESS, RUNNER_ADDRESS

RESOLVER_ADDRESS = (BROKER_ADDRESS[0], 53)
STAND_INS = IPv4Network("127.77.0.0/16")  # each allowed name is given one of these


def check_rule(host: str, port: int) -> None:
    """Raise unless the gateway can serve a rule for this canonical host."""
    if host.startswith("*.") and port in (RUNNER_ADDRESS[1], BROKER_ADDRESS[1]):
        raise BadInput(
            f"A wildcard cannot use port {port}, which the runner keeps for itself.",
            "Name each host in full.",
        )
    address = as_address(host)
    if address is None:
        return
    if host == RESOLVER_ADDRESS[0] or address in STAND_INS:
        raise BadInput(
            f"{host} is reserved for the gateway.",
            "Allow a name, and send it to that address with --connect-to.",
        )
    if address.is_unspecified or address.is_multicast or address == IPv4Address("255.255.255.255"):
        raise BadInput(f"{host} is not the address of one machine.", "Name each host.")
