"""Who holds a run's TLS key: the supervisor, or in a confidential VM the runner."""

from collections.abc import Callable
from typing import Protocol

from enclave.contract.config import Config
from enclave.contract.service import Address
from enclave.guest.child import UNDER_GRAMINE
from enclave.guest.handshake import Attester
from enclave.guest.service.callers import Identity
from enclave.guest.tee import DEFAULT_TEE


class Service(Protocol):
    """What the supervisor asks of either."""

    def certify(self) -> None:
        """Get a certificate that lasts as long as the lease that was just granted."""

    def start(self) -> None:
        """Begin to carry connections. Call it just before the agent starts."""

    def caller(self, address: Address) -> Identity | None:
        """Answer `enclave_agent.caller`."""

    def drain(self, then: Callable[[], None]) -> None:
        """Let the requests under way finish, and call `then` from another thread."""

    def finish(self) -> None:
        """The agent has ended. Deliver what it wrote last."""


def service_for(config: Config, attester: Attester) -> Service:
    """Call it in the main thread, once the broker has accepted evidence of `attester.tee`.

    Only a VM's evidence vouches for the runner. An SGX host must never have its own key certified.
    """
    if UNDER_GRAMINE or attester.tee == DEFAULT_TEE:
        from enclave.guest.service.own_key import OwnKey

        return OwnKey(config, attester)
    from enclave.guest.service.runners_key import RunnersKey

    return RunnersKey(config, attester)
