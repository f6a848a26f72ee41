"""The only way out of a jail: TCP to the hosts and ports in the manifest. See docs/network.md."""

from attest.net.connect_to import ConnectTo
from enclave.gateway.events import NetworkEvent, NetworkUsage
from enclave.gateway.plan import NetworkPlan

__all__ = ["ConnectTo", "NetworkEvent", "NetworkPlan", "NetworkUsage"]
