"""The URL of a resumable upload to Google, as for Gemini's files or Cloud Storage.

The upstream answers the first call with a URL whose query is a credential in itself, and SDKs send
the file there with no key. The agent gets that query encrypted, beside its lease token. So the
upload stays under the lease's rules and budget, and only an upload that the lease began can go on.
"""

import os
import re
from typing import ClassVar, Self
from urllib.parse import urlsplit

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from attest.base.net.relayed import TOKEN, RelayRule
from attest.errors import Refused
from attest.relay.credentials.kind import Authorised, Context
from attest.relay.screening import Head, Headers, Screened, parameter_names

_PARAMETER = re.compile(f"enclave-upload=({TOKEN.pattern})\\.((?:[0-9a-f]{{2}})+)")
_URL_HEADERS = ("location", "x-goog-upload-url", "x-goog-upload-control-url")
_NONCE_BYTES = 12


class UploadUrl:
    """Puts the upstream's own query back. It follows a call of any other kind."""

    place: ClassVar[str] = "in the upload's URL"

    def __init__(self, parameter: str, token: str, sealed: bytes) -> None:
        self._parameter, self.token, self._sealed = parameter, token, sealed

    @staticmethod
    def serves(rule: RelayRule) -> bool:
        return True

    @staticmethod
    def placeholder(token: str, rule: RelayRule, name: str, secret: bytes) -> str:
        return token

    @classmethod
    def find_token(cls, head: Head) -> Self | None:
        found = next(filter(None, map(_PARAMETER.fullmatch, head.parameters)), None)
        return cls(found[0], found[1], bytes.fromhex(found[2])) if found else None

    def remove_token(self, head: Head) -> Head:
        """Some clients send their key again, and the upstream has no need of it."""
        headers = [each for each in head.headers if self.token not in each[1]]
        return head.without_parameter(self._parameter)._replace(headers=headers)

    def check(self, rule: RelayRule) -> None:
        """`authorise` checks that the relay made this URL."""

    async def authorise(self, request: Screened, context: Context) -> Authorised:
        nonce, sealed = self._sealed[:_NONCE_BYTES], self._sealed[_NONCE_BYTES:]
        try:
            cipher = _cipher(context.secret, self.token)
            query = cipher.decrypt(nonce, sealed, f"{request.host}{request.path}".encode()).decode()
        except (InvalidTag, ValueError):
            raise Refused(
                "unknown-upload",
                "The relay gave out no such upload URL, or the secret has changed since.",
                "Begin the upload again.",
            ) from None
        scrub = dict.fromkeys(re.findall("(?:^|&)upload_id=([^&]+)", query), "=")
        scrub |= {context.word(): "="} if context.rule.kind == "key" else {}
        return Authorised(request._replace(query=f"?{query}"), scrub)


def seal_upload_urls(headers: Headers, host: str, token: str, secret: bytes) -> Headers:
    """A response's headers, with each upload URL in the form that `UploadUrl` takes."""
    passed = []
    for name, value in headers:
        if name.lower() in _URL_HEADERS and "upload_id=" in value:
            url = urlsplit(value)
            if "upload_id" in parameter_names(url.query):
                nonce, where = (
                    os.urandom(_NONCE_BYTES),
                    f"{url.hostname or host}{url.path}".encode(),
                )
                sealed = nonce + _cipher(secret, token).encrypt(nonce, url.query.encode(), where)
                value = url._replace(query=f"enclave-upload={token}.{sealed.hex()}").geturl()
        if name.lower() != "x-guploader-uploadid":  # the same id again
            passed.append((name, value))
    return passed


def _cipher(secret: bytes, token: str) -> AESGCM:
    """From what every replica has, and the agent lacks."""
    return AESGCM(HKDF(hashes.SHA256(), 32, token.encode(), b"upload URL").derive(secret))
