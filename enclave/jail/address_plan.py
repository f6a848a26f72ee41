"""How a jail's addresses stand for the allowed hosts. No I/O.

Each allowed name gets a loopback address of its own, so the address that a client dials tells the
gateway which host it wants, whatever the protocol. An allowed IP address stands for itself.
"""

from collections.abc import Sequence

from attest.base.net.hosts import as_address, patterns_for
from enclave.base.reserved import RESOLVER_ADDRESS, STAND_INS, check_rule
from enclave.config import NetworkRule
from enclave.contract.layout import BROKER_ADDRESS, HOST_NAME
from enclave.contract.service import routes
from enclave.jail.spec import Listen

MAX_WILDCARD_NAMES = 4096

RESOLVER = Listen(*RESOLVER_ADDRESS, udp=True)
BROKER = Listen(*BROKER_ADDRESS)
_EVERY_ADDRESS = "0.0.0.0"  # noqa: S104 - of the jail, which has only loopback
_OWN_NAMES = {"localhost": "127.0.0.1", HOST_NAME: "127.0.1.1"}


class NetworkPlan:
    """What a jail needs for these rules: `listeners` to bind and `files` to show."""

    def __init__(self, rules: Sequence[NetworkRule]) -> None:
        for rule in rules:
            check_rule(rule.host, rule.port)
        self._rules = {(rule.host, rule.port): rule for rule in rules}
        self._hosts = {rule.host for rule in rules}
        others = sorted(self._hosts - _OWN_NAMES.keys())
        names = [host for host in others if not (host.startswith("*.") or as_address(host))]
        self.stand_ins = _OWN_NAMES | {name: str(STAND_INS[n]) for n, name in enumerate(names, 1)}
        # The guest answers for another agent's name, and comes to the gateway with mutual TLS.
        self.routes = routes((rule.host, rule.port, rule.agent) for rule in rules)
        self.stand_ins |= {route.host: route.gateway[0] for route in self.routes.values()}
        self.inside = {route.host: address for (address, _), route in self.routes.items()}
        self.listeners = [RESOLVER, BROKER, *self._rule_listeners(rules)]
        # With its last dot too, or that spelling would go to a resolver that the host controls.
        known = self.stand_ins | self.inside | {f"{n}.": at for n, at in self.inside.items()}
        hosts = "".join(f"{address} {name}\n" for name, address in known.items())
        # A look-up of IPv6 alone would go there too, and some clients make one beside IPv4's.
        local = {n: at for n, at in known.items() if n.rstrip(".") in (*self.inside, "localhost")}
        hosts += "".join(f"::ffff:{address} {name}\n" for name, address in local.items())
        self.files = {
            "/etc/hosts": hosts.encode(),
            "/etc/resolv.conf": f"nameserver {RESOLVER.address}\nsearch .\n".encode(),
        }

    def _rule_listeners(self, rules: Sequence[NetworkRule]) -> list[Listen]:
        # A wildcard's names get their addresses later, so its port is held on all addresses.
        held = {rule.port for rule in rules if rule.host.startswith("*.")}
        listeners = []
        for rule in rules:
            address = self.stand_ins.get(rule.host, rule.host)
            shared = rule.port in held and ":" not in address
            listeners.append(Listen(_EVERY_ADDRESS if shared else address, rule.port))
            if shared and (literal := as_address(address)) and not literal.is_loopback:
                # A jail has routes only to its listeners' addresses, so this one needs a listener.
                listeners.append(Listen(address, RESOLVER.port, udp=True))
        return list(dict.fromkeys(listeners))

    def rule_for(self, host: str, port: int) -> NetworkRule | None:
        """The most specific rule that allows this, if any does."""
        for pattern in patterns_for(host):
            if rule := self._rules.get((pattern, port)):
                return rule
        return None

    def knows(self, name: str) -> bool:
        """Whether `name` resolves in the jail."""
        return name in self.stand_ins or not self._hosts.isdisjoint(patterns_for(name))


class AddressBook:
    """One run's stand-in addresses: the plan's, and those given out for wildcards since."""

    def __init__(self, plan: NetworkPlan) -> None:
        self._plan = plan
        self._addresses = plan.stand_ins | plan.inside
        self._names = {address: name for name, address in plan.stand_ins.items()}
        self._names |= {address: name for name, address in plan.inside.items()}

    def address_for(self, name: str) -> str | None:
        """None when the book is full. No address is reused: a client may still remember it."""
        if name not in self._addresses:
            if len(self._addresses) >= len(self._plan.stand_ins) + MAX_WILDCARD_NAMES:
                return None
            self._addresses[name] = str(STAND_INS[len(self._addresses) - len(_OWN_NAMES) + 1])
            self._names[self._addresses[name]] = name
        return self._addresses[name]

    def host_at(self, address: str, port: int) -> str:
        """What a client that dialled this address wants."""
        if address in self._names and not self._plan.rule_for(address, port):
            return self._names[address]
        return str(as_address(address))
