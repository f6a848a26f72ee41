"""The kinds of credential that the relay can spend. A new kind is a file, and a row in `KINDS`."""

from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.relay.credentials.header_key import HeaderKey
from attest.relay.credentials.kind import CredentialKind
from attest.relay.screening import Head

# The first that matches is taken, so the default kind comes last.
KINDS: list[type[CredentialKind]] = [HeaderKey]


def kind_for(rule: RelayRule) -> type[CredentialKind]:
    """The one kind as which the rule's secret may be spent."""
    return next(kind for kind in KINDS if kind.serves(rule))


def find_credential(head: Head) -> CredentialKind | None:
    """One of the request's lease tokens, as the first kind to recognise it holds it."""
    return next(filter(None, (kind.find_token(head) for kind in KINDS)), None)


def no_token() -> Refused:
    """The refusal for a request in which `find_credential` finds nothing."""
    return Refused(
        "no-token",
        f"The request carries no lease token {' or '.join(kind.place for kind in KINDS)}.",
        "Send the value that the manifest's secret delivers, in the key's place.",
    )
