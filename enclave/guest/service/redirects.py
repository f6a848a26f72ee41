"""Keeps a server's redirects from sending its callers to plain HTTP.

The server sees no TLS, so a framework redirects `/a/` to `http://HOST/a`. A client that followed
would repeat its request, body and all, in plain text to the host, which could also answer it.
"""

import re

from enclave.guest.service.turns import Turns

_HEAD_BYTES = 64 * 1024
_HEADERS = rb"(?:[^\r\n]+\r\n)*?"
_HOST = re.compile(rb"[A-Z]+ \S+ HTTP/1\.[01]\r\n%b(?i:host):[ \t]*(\S+)" % _HEADERS)
_LOCATION = re.compile(
    rb"(?:HTTP/1\.1 10[023][^\r\n]*\r\n%b\r\n)*HTTP/1\.[01] (?:20[12]|30\d)[^\r\n]*\r\n%b"
    rb"(?i:location:( http)://)([^/?#\s]+)" % (_HEADERS, _HEADERS)
)


class SecureRedirects(Turns):
    """Turns `Location: http://HOST` into `https`, for the host in a connection's first request.

    It looks at the start of each piece, since the host's timing could confuse a count of replies.
    The `s` takes the place of the space after the colon, so no length changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._host: bytes | None = None

    def from_caller(self, data: bytes) -> bytes:
        if self._host is None:
            found = _HOST.match(data, 0, _HEAD_BYTES)
            self._host = found[1].lower() if found else b""
        return super().from_caller(data)

    def to_caller(self, data: bytes) -> bytes:
        found = self._host and not self._is_upgraded and _LOCATION.match(data, 0, _HEAD_BYTES)
        if found and found[2].lower() == self._host:
            data = data[: found.start(1)] + b"https" + data[found.end(1) :]
        return super().to_caller(data)
