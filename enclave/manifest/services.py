"""Mistakes in the ports that an agent serves, and in its rules for calling other agents."""

from collections.abc import Container, Mapping
from typing import Any
from urllib.parse import urlsplit

from attest.base.documents import Place, shown
from attest.base.net.hosts import as_address
from attest.base.net.service_keys import MAX_NAMES
from enclave.contract.layout import BROKER_ADDRESS, RUNNER_ADDRESS
from enclave.manifest.clashes import Entries, check_unique

MAX_AGENT_HOSTS = 250  # each has an address of its own in the jail


def check_services(values: Mapping[str, Any], top: Place) -> None:
    """Note each such mistake in a manifest's values."""
    relays = [secret["relay"] for secret in values["secrets"] if secret["relay"]]
    relayed = {relay["host"] for relay in relays}
    relayed |= {urlsplit(relay["token_url"]).hostname for relay in relays if relay["token_url"]}
    relayed.discard(None)
    ports, place = values["listen"], top / "listen"
    check_unique((place / n / "port", listen["port"]) for n, listen in enumerate(ports))
    for n, listen in enumerate(ports):
        _check_port(listen["port"], values["network"], place / n / "port")
        _check_callers(listen, place / n)
        for name in relayed.intersection(listen["names"] or ()):
            cause = f"A secret is relayed to {shown(name)}, so no agent may answer as it."
            (place / n / "names").fault(cause, "Give the service another name.")
    if (count := len({name for each in ports for name in each["names"] or ()})) > MAX_NAMES:
        place.fault(f"The ports have {count} names in all.", f"The limit is {MAX_NAMES}.")
    _check_agent_rules(values["network"], relayed, top / "network")


def _check_port(port: int | None, rules: Entries, place: Place) -> None:
    """The jail's own listeners must leave the server this port on 127.0.0.1."""
    remedy = "Have the server listen on another. --publish chooses the port that callers see."
    if port in (RUNNER_ADDRESS[1], BROKER_ADDRESS[1]):
        place.fault(f"The runner keeps port {port} for itself.", remedy)
    elif port and any(rule["port"] == port and _is_on_loopback(rule["host"]) for rule in rules):
        place.fault(f"A [[network]] rule for a wildcard or localhost has port {port} too.", remedy)


def _is_on_loopback(host: str | None) -> bool:
    """Whether the gateway listens on 127.0.0.1 for a rule with this host."""
    return host in ("localhost", "127.0.0.1") or (host or "").startswith("*.")


def _check_callers(listen: Mapping[str, Any], place: Place) -> None:
    if place.faulty or any((place / key).faulty for key in ("names", "allow", "public")):
        return
    if listen["public"] and listen["allow"]:
        (place / "public").fault("A public port asks no caller's name.", "Remove this, or `allow`.")
    elif not (listen["public"] or listen["allow"]):
        remedy = 'Add allow = ["client:NAME"] or ["agent:NAME"], or else public = true.'
        place.fault("Nobody may call this port.", remedy)
    has_clients = any(caller and caller.startswith("client:") for caller in listen["allow"])
    if (has_clients or listen["public"]) and not listen["names"]:
        (place / "names").fault(
            "Callers other than agents know a service by its host name, and this has none.",
            'Add names = ["my-agent.example.com"], or ["localhost"] to try it out.',
        )


def _check_agent_rules(rules: Entries, relayed: Container[str], place: Place) -> None:
    agents: dict[str, str | None] = {}  # by host
    for n, rule in enumerate(rules):
        if not (host := rule["host"]) or (place / n / "agent").faulty:
            continue
        if agents.setdefault(host, rule["agent"]) != rule["agent"]:
            cause = f"The rules for {shown(host)} differ in `agent`."
            (place / n / "agent").fault(cause, "Give each agent a host name of its own.")
        if rule["agent"]:
            _check_agent_rule(rule, host in relayed, place / n)
    if (count := sum(map(bool, agents.values()))) > MAX_AGENT_HOSTS:
        place.fault(f"{count} hosts have `agent`.", f"The limit is {MAX_AGENT_HOSTS}.")


def _check_agent_rule(rule: Mapping[str, Any], is_relayed: bool, place: Place) -> None:
    if (host := rule["host"]).startswith("*") or host == "localhost" or as_address(host):
        (place / "host").fault(
            f"{shown(host)} cannot stand for an agent.",
            "Give it a host name. --connect-to can send that name to any address.",
        )
    if rule["ca"]:
        (place / "ca").fault("The broker vouches for an agent, and no other CA.", "Remove this.")
    if is_relayed:
        cause = f"A secret is relayed to {shown(rule['host'])}, so the relay answers there."
        (place / "agent").fault(cause, "Remove this, or that secret's `relay`.")
