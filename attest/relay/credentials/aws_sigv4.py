"""An AWS access key. The agent signs with placeholders, and the relay signs again with botocore.

The agent's signature is thrown away unchecked. The region and the service come from the rule.
"""

import hashlib
import logging
import re
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import quote, unquote_to_bytes

import msgspec

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context, read_fields, without_header
from attest.relay.minting import require_aws_call_named
from attest.relay.screening import Head, Headers, Screened, ambiguous, check_header
from attest.relay.scrubbing import unless_ordinary

_AUTHORIZATION = re.compile(rf"AWS4-HMAC-SHA256 Credential=({TOKEN.pattern})/")
_PAYLOAD_HASH = "x-amz-content-sha256"
# S3 checks the body against these itself, so it can pass in pieces. Signed chunks are not here.
_S3_PAYLOAD = re.compile("[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_REPLACED = ("date", "x-amz-date", "x-amz-security-token")
_WHAT = "the JSON that `aws configure export-credentials` prints"
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z", max_length=8192)]


class _Keys(msgspec.Struct, rename="pascal"):
    access_key_id: _Word
    secret_access_key: _Word
    session_token: _Word | None = None
    expiration: datetime | None = None


class AwsSigV4:
    """The lease token is the agent's access key id."""

    place: ClassVar[str] = "in the access key id of an AWS Signature Version 4"

    def __init__(self, token: str) -> None:
        self.token = token
        self._ranges: Headers = ()

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return rule.kind == "aws-sigv4"

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        _botocore()  # so that a run is refused at its start, and not at its first call
        _read_keys(secret, name)
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        found = _AUTHORIZATION.match(head.authorization)
        return cls(found[1]) if found else None

    def remove_token(self, head: Head) -> Head:
        if not {".", ".."}.isdisjoint(head.target.partition("?")[0].split("/")):
            raise ambiguous("its path has a dot segment, which S3 takes for part of a key")
        head = without_header(head, "Authorization")
        self._ranges = [each for each in head.headers if each[0].lower() in ("range", "if-range")]
        for name, value in self._ranges:
            check_header(name, value)
        return head._replace(headers=[h for h in head.headers if h[0].lower() not in _REPLACED])

    def check(self, rule: RelayRule) -> None:
        """There is only one place for it."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        rule, keys = context.rule, _read_keys(context.secret, context.name)
        await require_aws_call_named(request, rule, context.body)
        is_s3 = rule.service == "s3"
        declared = [value for name, value in request.headers if name.lower() == _PAYLOAD_HASH]
        headers = [each for each in request.headers if each[0].lower() != _PAYLOAD_HASH]
        if is_s3 and _S3_PAYLOAD.fullmatch(",".join(declared)):
            [payload] = declared
        elif any(value.startswith("STREAMING-") for value in declared):
            raise Refused(
                "signed-chunks",
                "The body is signed chunk by chunk, and the relay cannot sign it again.",
                "Have the SDK send an unsigned payload, as boto3 does.",
            )
        else:
            payload = hashlib.sha256(await context.body.whole()).hexdigest()
        if is_s3 or declared:
            headers.append((_PAYLOAD_HASH, payload))
        # The secret key is never sent, so no stored object can have come to hold it that way.
        stored = is_s3 and request.method in ("GET", "HEAD")
        request = request._replace(headers=[*headers, *(self._ranges if stored else ())])
        request, signature = _sign(request, rule, keys, payload)
        sent = filter(None, (keys.access_key_id, keys.session_token, signature))
        scrub = dict.fromkeys(sent, "=") | unless_ordinary(keys.secret_access_key)
        return Authorised(request, scrub, stored)


def _read_keys(secret: bytes, name: str) -> _Keys:
    keys = read_fields(secret, _Keys, name, _WHAT)
    if (ends := keys.expiration) and ends.replace(tzinfo=ends.tzinfo or UTC) <= datetime.now(UTC):
        raise Refused(
            "secret-expired",
            f"The temporary credentials in the secret {name} have expired.",
            "The owner can set fresh ones, which running agents then use at once.",
        )
    return keys


def _sign(request: Screened, rule: RelayRule, keys: _Keys, payload: str) -> tuple[Screened, str]:
    """The signed request, and its signature."""
    botocore = _botocore()
    request = request._replace(query=request.query[:1] + _canonical(request.query[1:]))
    url = f"https://{rule.authority}{request.path}{request.query}"
    signed = botocore.awsrequest.AWSRequest(request.method, url)
    for name, value in request.headers:
        signed.headers.add_header(name, value)
    credentials = botocore.credentials.ReadOnlyCredentials(*msgspec.structs.astuple(keys)[:3])
    kind = botocore.auth.S3SigV4Auth if rule.service == "s3" else botocore.auth.SigV4Auth
    signer = kind(credentials, rule.service, rule.region)
    signer.payload = lambda _: payload  # the body may not have arrived yet
    signer.headers_to_sign = cache(signer.headers_to_sign)  # it is slow, and is asked for twice
    signer.add_auth(signed)
    signature = signed.headers["Authorization"].rpartition("=")[2]
    return request._replace(headers=signed.headers.items()), signature


def _canonical(query: str) -> str:
    """botocore signs a query as it stands, and AWS checks it with every mark escaped."""
    pairs = (each.replace("+", " ").split("=", 1) for each in query.split("&") if each)
    return "&".join("=".join(quote(unquote_to_bytes(word), "") for word in pair) for pair in pairs)


@cache
def _botocore() -> Any:
    try:
        import botocore.auth
        import botocore.awsrequest
        import botocore.credentials
    except ImportError:
        raise Refused(
            "signer-missing",
            "The broker cannot sign for AWS, because botocore is not installed with it.",
            "The owner can install the `aws` extra: pip install '.[aws]' in the project's folder.",
        ) from None
    logging.getLogger("botocore.auth").setLevel(logging.INFO)  # DEBUG shows the session token
    return botocore
