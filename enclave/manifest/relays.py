"""What a relayed secret implies for the rest of a manifest: network rules, and SDKs' variables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from attest.base.documents import Place, shown
from attest.base.files import read_limited
from attest.base.net.credential_keys import settle_kind
from attest.base.net.relay_keys import MAX_CA_CHARACTERS, read_certificates
from attest.base.text import decode
from attest.errors import BadInput
from enclave.manifest.keys import NETWORK_RULE

GOOGLE_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_ENTRA_URL = re.compile(r"(https://[^/]+)/([^/]+)/oauth2/v2\.0/token")


def link_relays(values: dict[str, Any], ca_files: Mapping[int, Path], top: Place) -> None:
    """Give each relayed host one network rule, and each relay that rule's port, ca and private.

    `ca_files` are by the index of their rule. The agent also gets the variables that SDKs need.
    """
    network = _Network(list(values["network"]), ca_files, top / "network")
    implied: dict[str, str] = {}
    for n, secret in enumerate(values["secrets"]):
        relay, at = secret["relay"], top / "secrets" / n / "relay"
        if not (relay and relay["host"]):
            continue
        settle_kind(relay, at)
        why = f"to spend {secret['name']}"
        relay |= network.link(relay["host"], relay["port"], why, at / "host")
        if relay["token_url"]:
            url, why = urlsplit(relay["token_url"]), f"token requests for {secret['name']}"
            trust = network.link(url.hostname, url.port or 443, why, at / "token_url")
            relay |= {"token_ca": trust["ca"], "token_private": trust["private"]}
        if relay["kind"] == "google" and secret["env"] == GOOGLE_FILE_VARIABLE:
            # That variable names a file.
            secret |= {"env": None, "file": f"/run/secrets/{secret['name']}.json"}
            if sum(each["file"] == secret["file"] for each in values["secrets"]) > 1:
                at.fault(f"Another secret has its file, {secret['file']}.", "Move that one.")
            implied[GOOGLE_FILE_VARIABLE] = secret["file"]
        implied = _variables(secret, relay) | implied
    values["network"] = tuple(network.rules)
    if implied and values["agent"]:
        taken = {secret["env"] for secret in values["secrets"]}
        free = {name: value for name, value in implied.items() if name not in taken}
        values["agent"]["env"] = free | (values["agent"]["env"] or {})


def _variables(secret: Mapping[str, Any], relay: Mapping[str, Any]) -> dict[str, str]:
    """With these, an SDK finds the placeholder by itself, and asks no metadata service."""
    url = _ENTRA_URL.fullmatch(relay["token_url"] or "")
    match relay["kind"], secret["env"]:
        case "aws-sigv4", "AWS_ACCESS_KEY_ID":
            return {
                "AWS_SECRET_ACCESS_KEY": "held-by-the-relay",
                **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], relay["region"]),
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        case "oauth2", "AZURE_CLIENT_SECRET" if url:
            return {
                "AZURE_AUTHORITY_HOST": url[1],
                "AZURE_TENANT_ID": url[2],
                "AZURE_CLIENT_ID": relay["client_id"],
                "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
            }
        case "google", None:
            return {GOOGLE_FILE_VARIABLE: secret["file"], "NO_GCE_CHECK": "true"}
    return {}


class _Network:
    """A manifest's network rules, which grow by those that its relays imply."""

    def __init__(self, rules: list[Any], ca_files: Mapping[int, Path], place: Place) -> None:
        self.rules, self._ca_files, self._place = rules, ca_files, place

    def link(self, host: str, port: int | None, why: str, at: Place) -> dict[str, Any]:
        """The `port`, `ca` and `private` of the host's one rule."""
        own = [index for index, rule in enumerate(self.rules) if rule["host"] == host]
        if not own:
            own, implied = [len(self.rules)], {"host": host, "port": port, "why": why}
            self.rules.append(NETWORK_RULE.read({k: v for k, v in implied.items() if v}, at))
        rule = self.rules[own[0]]
        if len(own) > 1 or port not in (None, rule["port"]):
            at.fault(
                f"{shown(host)} is also named with another port.",
                "A relayed host is reached through the relay alone: keep one port.",
            )
        return {"port": rule["port"], "private": rule["private"], "ca": self._ca(own[0])}

    def _ca(self, index: int) -> str | None:
        place = self._place / index / "ca"
        if index not in self._ca_files or place.faulty:
            return None
        try:
            pem = read_limited(self._ca_files[index], MAX_CA_CHARACTERS, "a relayed host's CA")
            return read_certificates(decode(pem, "replace"))  # remarks may not be UTF-8
        except BadInput as problem:
            place.fault(problem.cause, problem.remedy)
            return None
