"""The keys of a `relay` table, which a manifest and a policy have in common."""

from collections.abc import Mapping
from typing import Any

from attest.base.documents import SIZE, Key, ListOf, number, shown, text
from attest.base.net.calls import read_pattern
from attest.base.net.credential_keys import CREDENTIAL_KEYS
from attest.base.net.hosts import as_address, canonical_host
from attest.base.net.meaning_keys import MEANING_KEYS
from attest.base.net.relayed import RelayRule
from attest.errors import BadInput
from attest.wire.kbs import BROKER_NAME

MAX_PATTERNS = 256
MAX_CA_CHARACTERS = 64 * 1024


def _host(typed: str) -> str:
    remedy = 'Write one name, like "api.example.com". Any port goes in `port`.'
    if not set(typed).isdisjoint("*/:@"):
        # The value is not repeated, because a URL can hold a password.
        raise BadInput("This is a wildcard, a URL, an address or has a port.", remedy)
    if as_address(host := canonical_host(typed)) or host == BROKER_NAME:
        raise BadInput(f"{shown(typed)} cannot be relayed: the relay goes by server name.", remedy)
    return host


def read_certificates(pem: str) -> str:
    """The certificates alone, for the text may hold the CA's key as well."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        found = x509.load_pem_x509_certificates(pem.encode(errors="replace"))
    except (ValueError, x509.InvalidVersion):
        raise BadInput("This holds no certificate.", "Give `ca` certificates in PEM.") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in found).decode()


RELAY_KEYS = {
    "host": Key(text(_host), 'The only host that gets the key: "api.example.com".', required=True),
    "port": Key(number(1, 65535), "Its port for HTTPS."),
    "allow": Key(
        ListOf(text(read_pattern), MAX_PATTERNS),
        'The calls allowed, like ["POST /v1/chat/completions"].',
        required=True,
    ),
    **CREDENTIAL_KEYS,
    "max_requests": Key(number(0, 1 << 50), "How many calls one measurement may make."),
    "max_bytes": Key(SIZE, 'How much its bodies may come to, both ways, like "100MiB".'),
    **MEANING_KEYS,
}


def relay_rule(table: Mapping[str, Any]) -> RelayRule:
    """From a table that was read with no fault."""
    return RelayRule(**{key: value for key, value in table.items() if value is not None})
