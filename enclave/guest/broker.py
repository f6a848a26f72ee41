"""Just enough HTTP/1.1 to talk to the one broker that the bundle pins, over TLS that ends here."""

import json
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attest.wire import kbs, tls
from enclave.guest.failures import Outage, Refusal
from enclave.guest.link import Connection

_NAME = kbs.BROKER_NAME.encode()  # as bytes, or `ssl` would import the IDNA codec
_MAX_HEADERS = 64
_MAX_LINE_BYTES = 8192


def pinned_context(ca_pem: str) -> ssl.SSLContext:
    """A client's context that trusts the owner's CA and no public root."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.narrow(context)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.load_verify_locations(cadata=ca_pem)
    return context


class BrokerConnection(Connection):
    """A connection whose peer has proved to be the broker."""

    max_reply_bytes = kbs.MAX_MESSAGE_BYTES

    def __init__(
        self, connection: socket.socket, context: ssl.SSLContext, cookie: str = ""
    ) -> None:
        try:
            super().__init__(context.wrap_socket(connection, server_hostname=_NAME))
        except ssl.SSLCertVerificationError as error:
            raise Refusal(
                "impostor-broker",
                f"The server is not the broker that this bundle pins: {error.verify_message}.",
                "Check the broker's address, or build again with this broker's identity.json.",
            ) from None
        self.cookie = cookie

    def request(self, path: str, body: object = None, bearer: str = "") -> dict[str, Any]:
        """POST `body`, or GET if there is none. Only a 200 returns."""
        content = b"" if body is None else json.dumps(body).encode()
        head = [
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1",
            f"Host: {kbs.BROKER_NAME}",
            "Content-Type: application/json",
            f"Content-Length: {len(content)}",
            *([f"Cookie: {self.cookie}"] if self.cookie else []),
            *([f"Authorization: Bearer {bearer}"] if bearer else []),
        ]
        self.socket.sendall("\r\n".join([*head, "", ""]).encode() + content)
        status, content = self._read_response()
        if status == 429 or status >= 500:
            raise Outage("broker-unavailable", _detail(content, status), "Try again shortly.")
        reply: dict[str, Any] = json.loads(content)
        if status != 200:
            raise Refusal(reply["code"], reply["detail"], reply.get("remedy", ""))
        return reply

    def _read_response(self) -> tuple[int, bytes]:
        status = int(self._read_line().split()[1])
        length = 0
        for _ in range(_MAX_HEADERS):
            name, _colon, value = self._read_line().partition(":")
            if not name:
                return status, self.stream.read(length)
            if name.lower() == "content-length":
                length = max(0, min(int(value), self.max_reply_bytes))
            elif name.lower() == "set-cookie":
                self.cookie = value.partition(";")[0].strip()
        raise ValueError("too many headers")

    def _read_line(self) -> str:
        line = self.stream.readline(_MAX_LINE_BYTES)
        if not line.endswith(b"\r\n"):
            raise ConnectionError("the broker closed the connection")
        return line[:-2].decode("latin-1")


@contextmanager
def errors_as_outages() -> Iterator[None]:
    """Raise `Outage` for a broken connection or an unusable reply, so that it is retried."""
    try:
        yield
    except OSError as error:
        raise Outage(
            "broker-unreachable",
            f"The broker cannot be reached: {error.strerror or error}.",
            "Check that `enclave broker serve` is running at that address.",
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        # The type alone: a message could quote what was being parsed.
        raise Outage(
            "bad-reply",
            f"The broker or the runner gave an unusable reply ({type(error).__name__}).",
            "Use the same release of enclave-runner on both.",
        ) from None


def _detail(content: bytes, status: int) -> str:
    try:
        return str(json.loads(content)["detail"])
    except (ValueError, KeyError, TypeError):
        return f"The broker answered with status {status}."
