"""How providers check credentials, written from their published rules and with no SDK's code."""

import base64
import hashlib
import hmac
import json
import os
import re
import time
from datetime import UTC, datetime
from functools import cache
from urllib.parse import quote, unquote, unquote_plus

from aiohttp import web
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

AWS_KEYS = {
    "Version": 1,
    "AccessKeyId": "ASIAREALKEYID0123456",
    "SecretAccessKey": "real/secret+access/key0123456789abcdefghij",
    "SessionToken": "IQoJb3JpZ2luX2Vj" + base64.b64encode(bytes(range(256)) * 2).decode(),
}
CLIENT_SECRET = "real~client.secret+with/marks=0123456789"
GOOGLE_EMAIL = "triage@claims.iam.gserviceaccount.com"
_SIGV4 = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


def canonical_request(method, target, headers, payload_hash, *, is_s3):
    """`headers` are the signed ones. Each segment is encoded twice, but for S3 once."""
    path, _, query = target.partition("?")
    segments = [quote(unquote(each) if is_s3 else each, safe="") for each in path.split("/")]
    pairs = [each.partition("=")[::2] for each in query.split("&") if each]
    pairs = sorted([quote(unquote(word), safe="") for word in pair] for pair in pairs)
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in sorted(headers))
    parts = "/".join(segments), "&".join(map("=".join, pairs)), lines, ";".join(sorted(headers))
    return "\n".join([method, *parts, payload_hash])


def sigv4(canonical, moment, scope, secret_key):
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    return hmac.new(
        key, f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{digest}".encode(), "sha256"
    ).hexdigest()


def check_aws(request, body, region, service, keys=AWS_KEYS):
    """Raises 403, which quotes the canonical request as S3's does, unless `keys` signed it."""
    given = request.headers
    found = _SIGV4.fullmatch(given.get("Authorization", ""))
    if not found:
        raise web.HTTPForbidden(text="MissingAuthenticationToken")
    key_id, scope, names, signature = found.groups()
    signed = {name: ",".join(given.getall(name)) for name in names.split(";")}
    moment, digest = given["X-Amz-Date"], hashlib.sha256(body).hexdigest()
    payload = given["X-Amz-Content-SHA256"] if service == "s3" else digest
    canonical = canonical_request(
        request.method, request.raw_path, signed, payload, is_s3=service == "s3"
    )
    age = datetime.now(UTC) - datetime.strptime(moment, "%Y%m%dT%H%M%S%z")
    if not (
        (key_id, given.get("X-Amz-Security-Token"))
        == (keys["AccessKeyId"], keys.get("SessionToken"))
        and scope == f"{moment[:8]}/{region}/{service}/aws4_request"
        and abs(age.total_seconds()) < 300
        and {"host", *(n.lower() for n in given if n.lower().startswith("x-amz-"))} <= {*signed}
        and payload in (digest, "UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
        and signature == sigv4(canonical, moment, scope, keys["SecretAccessKey"])
    ):
        quoted = [key_id, signature, canonical, canonical.encode().hex(" ")]
        raise web.HTTPForbidden(text="\n".join(["SignatureDoesNotMatch", *quoted]))


@cache
def google_key():
    return rsa.generate_private_key(65537, 2048)


def google_account():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    account = {
        "type": "service_account",
        "project_id": "claims",
        "private_key_id": "real-key-id",
        "private_key": google_key().private_bytes(*form, serialization.NoEncryption()).decode(),
        "client_email": GOOGLE_EMAIL,
        "token_uri": "https://elsewhere.test/token",
    }
    return json.dumps(account, indent=2)


class TokenEndpoint:
    """RFC 6749's client credentials, and RFC 7523's assertions as Google takes them."""

    def __init__(self, *client_ids):
        self.client_ids, self.secret, self.lifetime = client_ids, CLIENT_SECRET, 3599
        self.asked, self.issued = [], {}

    async def __call__(self, request):
        self.asked.append(form := dict(await request.post()))
        if form["grant_type"] == "client_credentials":
            scope = self._client(request, form)
        else:
            scope = self._assertion(request, form)
        if scope is None:
            error = {"error": "invalid_client", "error_description": f"AADSTS7000215: {form}"}
            return web.json_response(error, status=401)
        self.issued[token := f"eyJreal.{os.urandom(300).hex()}"] = scope
        reply = {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}
        return web.json_response(reply)

    def check(self, request, scope):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or self.issued.get(token) != scope:
            raise web.HTTPUnauthorized(text=f"Not a token for {scope}: {token}")

    def _client(self, request, form):
        client, secret = form.get("client_id"), form.get("client_secret")
        if basic := request.headers.get("Authorization"):
            pair = base64.b64decode(basic.removeprefix("Basic ")).decode().split(":")
            client, secret = (None, None) if secret else map(unquote_plus, pair)
        return (
            form.get("scope", "") if client in self.client_ids and secret == self.secret else None
        )

    def _assertion(self, request, form):
        signed = form["assertion"].rpartition(".")[0].encode()
        *parts, signature = (
            base64.urlsafe_b64decode(f"{x}==") for x in form["assertion"].split(".")
        )
        header, claims = map(json.loads, parts)
        try:
            google_key().public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            return None
        form["claims"] = claims
        is_valid = (
            form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
            and (header["alg"], header["kid"]) == ("RS256", "real-key-id")
            and (claims["iss"], claims["aud"])
            == (GOOGLE_EMAIL, f"https://{request.host}{request.path}")
            and claims["iat"] <= time.time() < claims["exp"] <= claims["iat"] + 3600
        )
        return claims["scope"] if is_valid else None
