"""A caller's view of one service."""

import http.client
import os
import socket
import ssl
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from attest.base.documents import Place
from attest.base.files import read_limited
from attest.base.inputs import decode_certificates
from attest.base.net.connect_to import ConnectTo, destination
from attest.base.net.hosts import authority
from attest.base.net.proxy import PROXY_REMEDY, Proxy
from attest.base.net.urls import Url, parse_url
from attest.errors import BadInput, Unavailable
from attest.evidence.shapes import DIGEST, Several
from attest.identity import BrokerIdentity
from attest.services.expected import Expected
from attest.services.statement import AttestedService
from attest.services.tls import CheckingContext
from attest.services.transports import AsyncTransport, Transport

PathLike = str | os.PathLike[str]

TIMEOUT_SECONDS = 20.0
MAX_CA_BYTES = 64 * 1024


class Service:
    """The service that must answer at `url`: an agent that `broker` has attested."""

    def __init__(
        self,
        url: str,
        *,
        broker: BrokerIdentity | PathLike,
        agent: str | None = None,
        measurements: str | Collection[str] | None = None,
        boot: Mapping[str, str] | None = None,
        max_age: float | None = None,
        simulated: bool = False,
        client: PathLike | None = None,
        ca: PathLike | None = None,
        proxy: str | None = None,
    ) -> None:
        """With neither `agent` nor `measurements`, the host name must be one of the service's.

        `client` is a file from `enclave broker client add`. `ca`, from `enclave broker ca`, saves
        the one connection on which the root is otherwise learnt. `proxy` is an HTTP proxy's URL.
        """
        self._url, self._client = service_url(url), client
        self._proxy = Proxy.choose(proxy)
        self._root = None if ca is None else _read_root(Path(ca))
        identity = (
            broker if isinstance(broker, BrokerIdentity) else BrokerIdentity.load(Path(broker))
        )
        self._expected = Expected(
            broker=identity,
            simulated=simulated,
            agent=agent,
            measurements=None if measurements is None else read_measurements(measurements),
            boot=dict(boot or {}),
            max_age=max_age,
        )

    def verify(self) -> AttestedService:
        """Connect, send no request, and say what answers. Raises Refused or Unavailable."""
        certificate = fetch_certificate(self._url, proxy=self._proxy)
        service = self._expected.judge(certificate, self._url.host, time.time())
        self._root = self._root or service.root
        return service

    def ssl_context(self) -> CheckingContext:
        """A context that checks each new connection. A refusal is a `ServiceRefused`."""
        context = CheckingContext.create(self._expected, self._root or self.verify().root)
        if self._client is not None:
            try:
                context.load_cert_chain(self._client, password="")  # and so it never prompts
            except OSError as error:
                why = "it is no certificate with its key" if isinstance(error, ssl.SSLError) else ""
                raise BadInput(
                    f"Cannot use the client's file {self._client}: {why or error.strerror}.",
                    "Use a file that `enclave broker client add` wrote.",
                ) from None
        return context

    def transport(self, httpx: ModuleType, **options: Any) -> Any:
        """For `httpx.Client`. Pass the module, httpx or httpx2, and `HTTPTransport`'s options."""
        return Transport(httpx, self.ssl_context, self._by_proxy(options))

    def async_transport(self, httpx: ModuleType, **options: Any) -> Any:
        """As `transport`, for `httpx.AsyncClient`."""
        return AsyncTransport(httpx, self.ssl_context, self._by_proxy(options))

    def _by_proxy(self, options: dict[str, Any]) -> dict[str, Any]:
        if self._proxy and self._proxy.carries(self._url.host):
            return {"proxy": self._proxy.url, **options}
        return options


def service_url(typed: str) -> Url:
    """Read a service's URL, whose path does not matter."""
    return parse_url(typed, "The service's URL", with_path=True)


def read_measurements(typed: str | Collection[str]) -> tuple[str, ...]:
    """One measurement or several, in their canonical spelling."""
    place = Place("argument") / "measurement"
    read = Several(DIGEST).read(typed if isinstance(typed, str) else list(typed), place)
    place.raise_faults()
    return read


def fetch_certificate(
    url: Url, connect_to: Sequence[ConnectTo] = (), proxy: Proxy | None = None
) -> bytes:
    """The certificate whose key the server proves that it holds. Nothing else is checked here.

    In TLS 1.3 that proof comes before a server can refuse a client that shows no certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    host, port, _ = destination(connect_to, url.host, url.port)
    try:
        with (
            _connect(host, port, proxy) as plain,
            context.wrap_socket(plain, server_hostname=url.host) as connection,
        ):
            return connection.getpeercert(True) or b""
    except OSError as error:
        why = getattr(error, "reason", None) or error.strerror or "it did not answer in time"
        raise Unavailable(
            f"No TLS 1.3 server answers at {authority(host, port)}: {why}.",
            "Check the address, and that the agent is running with --publish.",
        ) from None


def _connect(host: str, port: int, proxy: Proxy | None) -> socket.socket:
    if not (proxy and proxy.carries(host)):
        return socket.create_connection((host, port), TIMEOUT_SECONDS)
    with ExitStack() as failing:
        try:
            plain = socket.create_connection((proxy.host, proxy.port), TIMEOUT_SECONDS)
            failing.enter_context(plain).sendall(proxy.connect_request(host, port))
            with http.client.HTTPResponse(plain, method="CONNECT") as reply:
                reply.begin()  # it reads no further, since in TLS the client speaks first
        except (OSError, http.client.HTTPException):
            raise Unavailable(f"No answer came from {proxy.name}.", PROXY_REMEDY) from None
        if reply.status // 100 != 2:
            cause = f"Cannot reach {authority(host, port)}: {proxy.refusal(reply.status)}."
            raise Unavailable(cause, PROXY_REMEDY)
        failing.pop_all()
    return plain


def _read_root(path: Path) -> str:
    found = decode_certificates(read_limited(path, MAX_CA_BYTES, "the CA"), "the CA")
    return "".join(map(ssl.DER_cert_to_PEM_cert, found))
