"""Secrets' values from a Vault KV version 2 engine. docs/vault.md describes the layout."""

import ipaddress
import re
import ssl
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import msgspec

from attest.broker.store import T
from attest.errors import BadInput, Refused, Unavailable
from attest.policy.model import NAME_PATTERN
from attest.wire.kbs import MAX_SECRET_BYTES

LABEL = "secret-source"
FIELD = "value"
MAX_REPLY_BYTES = 1024 * 1024
TIMEOUT = 5.0  # within a guest's patience, so that it hears of the outage

_PATH = re.compile(rf"{NAME_PATTERN}(/{NAME_PATTERN})*")
_REMEDY = "Check Vault and the broker's token, or run `enclave broker secret source` again."


class VaultSource(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    token: str
    mount: str = "secret"
    prefix: str = "enclave"
    ca: str | None = None  # PEM, in place of the system's roots

    def __repr__(self) -> str:
        return f"VaultSource(url={self.url!r})"


class Version(msgspec.Struct):
    version: int
    created_time: datetime


class _Entry(msgspec.Struct):
    metadata: Version
    data: dict[str, Any] = {}


class _Listing(msgspec.Struct):
    keys: list[str]


class _Reply(msgspec.Struct):
    data: msgspec.Raw = msgspec.Raw(b"null")
    errors: list[str] | None = None


class Vault:
    """Only Vault's own word that a secret is absent gives None. All else is an outage."""

    def __init__(self, source: VaultSource) -> None:
        self.url, self._source = _base_url(source.url), source
        if not (_PATH.fullmatch(source.mount) and _PATH.fullmatch(source.prefix)):
            raise BadInput("That is not a path in Vault.", "Write it like secret, or team/agents.")
        if not re.fullmatch(r"[!-~]+", source.token):
            raise BadInput("That is not a Vault token.", "Pipe in the token, and nothing else.")
        try:
            self._tls = ssl.create_default_context(cadata=source.ca)
        except (ssl.SSLError, ValueError, TypeError):
            raise BadInput("Vault's CA is not a PEM certificate.") from None

    def path(self, agent: str, name: str) -> str:
        """As `vault kv put` takes it."""
        return f"{self._source.mount}/{self._source.prefix}/{agent}/{name}"

    async def version(self, agent: str, name: str) -> Version | None:
        """Reads no value, so that a renewal does not show as a read in Vault's audit log."""
        entry = await self._kv("GET", "subkeys", f"{agent}/{name}", _Entry)
        return entry.metadata if entry else None

    async def read(self, agent: str, name: str) -> tuple[int, bytes] | None:
        if (entry := await self._kv("GET", "data", f"{agent}/{name}", _Entry)) is None:
            return None
        text = entry.data.get(FIELD)
        value = text.encode() if isinstance(text, str) else b""
        if not 0 < len(value) <= MAX_SECRET_BYTES:
            raise Refused(
                "unusable-secret",
                f"In Vault, {agent}/{name} has no field {FIELD} "
                f"with from 1 to {MAX_SECRET_BYTES:,} bytes of text.",
                f"Write it with `vault kv put PATH {FIELD}=-`.",
            )
        return entry.metadata.version, value

    async def children(self, folder: str = "") -> list[str]:
        """The agents or, of one agent, the secrets. Vault ends a folder's name with a slash."""
        listing = await self._kv("LIST", "metadata", folder, _Listing)
        shape = re.compile(NAME_PATTERN if folder else f"{NAME_PATTERN}/")
        return [key.rstrip("/") for key in listing.keys if shape.fullmatch(key)] if listing else []

    async def renew_token(self) -> None:
        """Keep a periodic token alive. Vault answers 400 for one that needs no renewing."""
        status, _ = await self._request("POST", "auth/token/renew-self")
        if status not in (200, 400):
            raise self._outage(f"answered {status} when the broker renewed its token")

    async def _kv(self, method: str, kind: str, rest: str, shape: type[T]) -> T | None:
        path = f"{self._source.mount}/{kind}/{self._source.prefix}/{rest}"
        status, body = await self._request(method, path)
        try:
            reply = msgspec.json.decode(body, type=_Reply)
            if status == 200:
                return msgspec.json.decode(reply.data, type=shape)
            # A missing mount is a 404 too, but names an error. A deleted version has metadata.
            if status == 404 and (reply.errors == [] or bytes(reply.data) != b"null"):
                return None
        except (msgspec.MsgspecError, ValueError, RecursionError):
            pass  # its words could quote a value
        raise self._outage(f"gave no usable answer for {kind} (status {status})")

    async def _request(self, method: str, path: str) -> tuple[int, bytes]:
        import aiohttp  # slow to import, and most admin commands never get here

        body = bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT)) as http,
                http.request(
                    method,
                    f"{self.url}/v1/{path}",
                    headers={"X-Vault-Token": self._source.token},
                    ssl=self._tls,
                    allow_redirects=False,  # one could take the token elsewhere
                ) as response,
            ):
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise self._outage(f"sent more than {MAX_REPLY_BYTES:,} bytes")
                return response.status, bytes(body)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._outage(f"cannot be reached ({type(error).__name__})") from None

    @staticmethod
    def _outage(what: str) -> Unavailable:
        return Unavailable(f"The broker's Vault {what}.", _REMEDY)  # hosts read this: no address


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        plain = parts.hostname and parts.port != 0 and not extras
        if plain and (
            parts.scheme == "https"
            or (parts.scheme == "http" and ipaddress.ip_address(parts.hostname or "").is_loopback)
        ):
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise BadInput(
        "That is not a safe address for Vault.",
        "Write https://HOST:PORT. Plain http:// will do for a loopback address, such as 127.0.0.1.",
    )
