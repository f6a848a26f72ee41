"""How a service's names and callers are typed, in a manifest and in a policy."""

from attest.base.documents import shown, text
from attest.base.net.hosts import canonical_host
from attest.errors import BadInput
from attest.wire.kbs import BROKER_NAME

MAX_NAMES = 64  # of one service, all of which go into its certificate
_OWN_DOMAIN = BROKER_NAME.partition(".")[2]


def _name(typed: str) -> str:
    if "*" in typed:
        raise BadInput(f"{shown(typed)} is a wildcard.", "List each name that callers will use.")
    name = canonical_host(typed)
    if f".{name}".endswith(f".{_OWN_DOMAIN}"):
        raise BadInput(f"Names in {_OWN_DOMAIN} are the broker's own.", "Choose another.")
    return name


SERVICE_NAME = text(_name)
CALLER = text(
    pattern="(?:agent|client):[A-Za-z0-9_][A-Za-z0-9._-]{0,252}",
    remedy='Write "agent:NAME" for an attested agent, or "client:NAME" for a client of the broker.',
)
