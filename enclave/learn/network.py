"""The ordinary gateway, with rules that also admit any public host."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from attest.base.net.hosts import as_address
from attest.base.net.public import is_public
from attest.errors import Unavailable
from enclave.base.reserved import STAND_INS
from enclave.config import NetworkRule
from enclave.jail.address_plan import BROKER, NetworkPlan
from enclave.jail.network import bind_listeners
from enclave.jail.spec import Listen
from enclave.services.gateway.server import Gateway
from enclave.services.gateway.tunnel import reset

# For listeners that are made as the agent dials. All must fit in one message, which takes 253.
SPARE_SOCKETS = {socket.AF_INET: 224, socket.AF_INET6: 16}


class LearningPlan(NetworkPlan):
    """No route leads to a broker. Without `new_hosts`, only the rules' hosts can be reached."""

    def __init__(self, rules: Sequence[NetworkRule], *, new_hosts: bool) -> None:
        super().__init__(rules)
        self.listeners.remove(BROKER)
        self._new_hosts = new_hosts

    def rule_for(self, host: str, port: int) -> NetworkRule | None:
        if listed := super().rule_for(host, port):
            return listed
        is_address = as_address(host) is not None
        if not self._new_hosts or host == "localhost" or (is_address and not is_public(host)):
            return None
        # As under a wildcard, the gateway dials only the public addresses that the name has.
        return NetworkRule("*", port)

    def knows(self, name: str) -> bool:
        return self._new_hosts or super().knows(name)


class LearningGateway(Gateway):
    """Starts to listen at an address just before a process dials it."""

    def __init__(self, *more: Any, objection: Callable[[str], str | None], **named: Any) -> None:
        """`objection` says why a host that the rules allow may not be reached yet."""
        super().__init__(*more, **named)
        self._objection = objection

    def admit(self, client: socket.socket, wanted: Listen) -> None:
        if why := self._objection(wanted.address):
            reset(client)
            self._block("connect", wanted.address, wanted.port, why)
        else:
            super().admit(client, wanted)

    def listen(self, at: Listen, routing: socket.socket, spares: list[socket.socket]) -> bool:
        """Say whether the gateway answers there. It never takes the agent's own addresses."""
        address, host = as_address(at.address), self.host_at(at.address, at.port)
        wildcard = Listen("0.0.0.0", at.port) in self._sockets  # noqa: S104 (the jail's)
        if at in self._sockets or (wildcard and address and address in STAND_INS):
            return True
        if not address or (address.is_loopback and address not in STAND_INS):
            return False
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        spare = next((each for each in spares if each.family == family), None)
        if spare and self._plan.rule_for(host, at.port):
            spares.remove(spare)
            with suppress(Unavailable):  # the agent holds that port on every address
                self._sockets |= bind_listeners([at], [routing.dup(), spare])
                self._watch(at)
        return at in self._sockets
