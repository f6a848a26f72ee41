"""The only way out of a jail: TCP to the hosts and ports in the manifest."""

from attest.base.net.connect_to import ConnectTo
from enclave.events.network import NetworkEvent, NetworkUsage
from enclave.jail.address_plan import NetworkPlan

__all__ = ["ConnectTo", "NetworkEvent", "NetworkPlan", "NetworkUsage"]
