"""What the supervisor does for a service, whether it holds the TLS key or a VM's runner does."""

import os
from collections.abc import Mapping
from typing import Any

from attest.wire import certification
from enclave.contract import layout
from enclave.contract.config import Config
from enclave.guest import delivery
from enclave.guest.failures import Refusal
from enclave.guest.handshake import Attester

ROOTS = f"{layout.SECRETS_FOLDER}/.agents-ca.pem"
# The measured lists of roots cannot change, so each kind of client is pointed at a longer one.
_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_TIMEOUT = 20.0


def ask_broker(attester: Attester, asked: Mapping[str, Any]) -> str:
    """Add the lease key's signature to a request for a certificate, and return the answer."""
    lease = attester.lease
    request = certification.as_holder(asked, attester.broker_digest, lease["id"], attester.sign)
    timeout = min(_TIMEOUT, max(lease["renew"], 1.0))
    return str(attester.ask_as_holder(certification.PATH, request, timeout)["certification"])


def trust(certificate: str, config: Config) -> None:
    """Have the agent's clients trust the one from `local`, unless the manifest sets their roots."""
    with open(layout.CA_BUNDLE, "rb") as measured, open(ROOTS, "wb") as file:
        file.write(measured.read() + b"\n" + certificate.encode())
    for show in delivery.after_writing:
        show()
    for name in _VARIABLES:
        if name not in config["agent"]["env"]:
            delivery.variables.setdefault(os.fsencode(name), ROOTS.encode())


def skip_proxies(config: Config) -> None:
    """A proxy that the agent's variables name would be sent its plain text for another agent."""
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in delivery.variables.items()}
    given = {**config["agent"]["env"], **own}
    if any(name.lower().endswith("_proxy") for name in given):
        hosts = sorted({rule["host"] for rule in config["network"] if rule["agent"]})
        for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
            before = given.get(name, given.get(other, ""))
            after = before if before == "*" else ",".join(filter(None, (before, *hosts)))
            delivery.variables[name.encode()] = os.fsencode(after)


def unknown_caller() -> Refusal:
    """For an address that no caller was given."""
    return Refusal(
        "unknown-caller",
        "No caller's connection comes from that address.",
        "Give the peer's address as the socket has it, not one from a header.",
    )
