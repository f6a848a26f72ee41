"""Lets the agent's clients write https:// for another agent, as well as http://.

That TLS goes no further than the endpoint beside them. Its certificate is made for this run, is no
authority's, and names only those hosts, so trusting it gives nobody else anything.
"""

import ssl
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire.keys import CURVE
from enclave.contract.service import Route
from enclave.guest.service.contexts import tls_context


def local_server(routes: Iterable[Route], folder: str | None) -> tuple[str, ssl.SSLContext]:
    """A certificate as PEM, which outlasts any run, and the context that serves it."""
    key, hosts = ec.generate_private_key(CURVE), sorted({route.host for route in routes})
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "enclave-runner local")])
    since, until = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, since, until)
    names = x509.SubjectAlternativeName([x509.DNSName(host) for host in hosts])
    builder = builder.add_extension(names, critical=False)
    builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
    own = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    return own, tls_context(own, key, root=None, is_server=True, private_folder=folder)
