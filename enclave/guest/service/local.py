"""Lets the agent's clients write https:// for another agent, as well as http://.

That TLS goes no further than the endpoint beside them. Its certificate is made for this run, is no
authority's, and names only those hosts, so trusting it gives nobody else anything.
"""

import os
from collections.abc import Collection
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from enclave.contract import layout
from enclave.contract.config import Config
from enclave.guest import delivery

ROOTS = f"{layout.SECRETS_FOLDER}/.agents-ca.pem"
# The measured lists of roots cannot change, so each kind of client is pointed at a longer one.
_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


def self_signed(key: ec.EllipticCurvePrivateKey, hosts: Collection[str]) -> str:
    """A server's certificate, as PEM. It outlasts any run, whatever the host's clock says."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "enclave-runner local")])
    since, until = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, since, until)
    names = x509.SubjectAlternativeName([x509.DNSName(host) for host in sorted(hosts)])
    builder = builder.add_extension(names, critical=False)
    builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def trust(certificate: str, config: Config) -> None:
    """Have the agent's clients trust it, unless the manifest chooses their roots."""
    with open(layout.CA_BUNDLE, "rb") as measured, open(ROOTS, "wb") as file:
        file.write(measured.read() + b"\n" + certificate.encode())
    for show in delivery.after_writing:
        show()
    for name in _VARIABLES:
        if name not in config["agent"]["env"]:
            delivery.variables.setdefault(os.fsencode(name), ROOTS.encode())
