"""An `ssl.SSLContext` whose connections carry no data until their server has passed the check."""

import ssl
import threading
import time
from typing import Any

from attest.base.net.hosts import canonical_host
from attest.errors import Refused
from attest.services.expected import Expected
from attest.services.statement import AttestedService

_DEADLINES = threading.Lock()


class ServiceRefused(ssl.SSLCertVerificationError):
    """A refusal, in the form in which HTTP libraries expect a handshake to fail."""

    def __init__(self, refusal: Refused) -> None:
        super().__init__(ssl.SSL_ERROR_SSL, f"{refusal.cause} {refusal.remedy}".rstrip())
        self.code, self.verify_message = refusal.code, refusal.cause


class _Checked:
    """For both kinds of connection. OpenSSL would also shake hands unasked, at a read or write."""

    attested: AttestedService | None = None

    def do_handshake(self: Any, *arguments: Any, **named: Any) -> None:
        super().do_handshake(*arguments, **named)  # type: ignore[misc]
        self.attested = self.context.judge(self.getpeercert(True), self.server_hostname)

    def read(self, *arguments: Any, **named: Any) -> Any:
        self._require_checked()
        return super().read(*arguments, **named)  # type: ignore[misc]

    def write(self, data: Any) -> Any:
        self._require_checked()
        return super().write(data)  # type: ignore[misc]

    def _require_checked(self) -> None:
        if self.attested is None:
            self.do_handshake()


class _CheckedSocket(_Checked, ssl.SSLSocket):
    def send(self, data: Any, flags: int = 0) -> int:
        self._require_checked()
        return super().send(data, flags)


class _CheckedObject(_Checked, ssl.SSLObject):
    pass


class CheckingContext(ssl.SSLContext):
    """OpenSSL checks the chain as usual. The broker's statement is checked after that."""

    sslsocket_class = _CheckedSocket
    sslobject_class = _CheckedObject
    _expected: Expected
    earliest_deadline = float("inf")  # among the statements of all its connections

    @classmethod
    def create(cls, expected: Expected, root: str) -> "CheckingContext":
        context = cls(ssl.PROTOCOL_TLS_CLIENT)
        context._expected = expected
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = not expected.names_the_service
        context.load_verify_locations(cadata=root)
        return context

    def judge(self, certificate: bytes | None, server_name: str | None) -> AttestedService:
        """Raise ServiceRefused unless this is the service that is expected."""
        host = canonical_host(server_name) if server_name else "a connection with no host name"
        try:
            service = self._expected.judge(certificate or b"", host, time.time())
        except Refused as refusal:
            raise ServiceRefused(refusal) from None
        with _DEADLINES:
            self.earliest_deadline = min(self.earliest_deadline, self._expected.deadline(service))
        return service
