"""The kinds of credential that the relay can spend. A new kind is a file, and a row in `KINDS`."""

from attest.base.net.relayed import RelayRule
from attest.relay.credentials.aws_sigv4 import AwsSigV4
from attest.relay.credentials.basic import Basic
from attest.relay.credentials.google import Google
from attest.relay.credentials.header_key import HeaderKey
from attest.relay.credentials.kind import CredentialKind
from attest.relay.credentials.oauth2 import OAuth2
from attest.relay.credentials.query_key import QueryKey
from attest.relay.credentials.upload_url import UploadUrl
from attest.relay.screening import Head

# A request's tokens are found in this order, and its credentials are added in the reverse one. So
# a signature covers the others, and HeaderKey, which takes a token in any header, comes last.
KINDS: list[type[CredentialKind]] = [AwsSigV4, OAuth2, Google, Basic, QueryKey, HeaderKey]


def kind_for(rule: RelayRule) -> type[CredentialKind]:
    """The kind whose placeholder the agent gets for the rule's secret."""
    return next(kind for kind in KINDS if kind.serves(rule))


def find_credential(head: Head) -> CredentialKind | None:
    """One of the request's lease tokens, as the first kind to recognise it holds it."""
    found = (kind.find_token(head) for kind in KINDS)
    return UploadUrl.find_token(head) or next(filter(None, found), None)
