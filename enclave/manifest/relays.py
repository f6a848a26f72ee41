"""Relayed secrets, and the [[network]] rules that go with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attest.base.documents import Place, shown
from attest.base.files import read_limited
from attest.base.net.relay_keys import MAX_CA_CHARACTERS, read_certificates
from attest.base.text import decode
from attest.errors import BadInput
from enclave.manifest.keys import NETWORK_RULE


def link_relays(values: dict[str, Any], ca_files: Mapping[int, Path], top: Place) -> None:
    """Give each relayed host one network rule, and each relay that rule's port, ca and private.

    `ca_files` are by the index of their rule.
    """
    rules = list(values["network"])
    for n, secret in enumerate(values["secrets"]):
        relay, at = secret["relay"], top / "secrets" / n / "relay"
        if not (relay and relay["host"]):
            continue
        host = relay["host"]
        own = [index for index, rule in enumerate(rules) if rule["host"] == host]
        if not own:
            own = [len(rules)]
            implied = {"host": host, "port": relay["port"], "why": f"to spend {secret['name']}"}
            rules.append(NETWORK_RULE.read({k: v for k, v in implied.items() if v}, at))
        rule = rules[own[0]]
        if len(own) > 1 or relay["port"] not in (None, rule["port"]):
            (at / "host").fault(
                f"{shown(host)} is also named with another port.",
                "A relayed host is reached through the relay alone: keep one port.",
            )
        relay |= {"port": rule["port"], "private": rule["private"]}
        place = top / "network" / own[0] / "ca"
        if own[0] in ca_files and not place.faulty:
            relay["ca"] = _certificates(ca_files[own[0]], place)
    values["network"] = tuple(rules)


def _certificates(path: Path, place: Place) -> str | None:
    try:
        pem = read_limited(path, MAX_CA_CHARACTERS, "a relayed host's CA")
        return read_certificates(decode(pem, "replace"))  # remarks may be in any encoding
    except BadInput as problem:
        place.fault(problem.cause, problem.remedy)
        return None
