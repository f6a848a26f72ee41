"""Secrets' values from a Vault KV version 2 engine, laid out as docs/reference/storage.md says."""

import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from typing import Any

import msgspec

from attest.base.net import requests
from attest.base.net.urls import parse_url
from attest.base.secret_text import secret_from_saved
from attest.broker.store.schema import T
from attest.errors import BadInput, Refused, Unavailable
from attest.evidence.messages import NAME_PATTERN

LABEL = "secret-source"
FIELD = "value"
MAX_REPLY_BYTES = 1024 * 1024
TIMEOUT = 5.0  # shorter than a guest's timeout, so that the guest hears of the outage
SHORTEST_PERIOD = 180  # seconds: the broker renews its token every minute, and may miss a turn

_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)  # their text could quote a value
_ABSENT_VERSION = 2**31 - 1
_PATH = re.compile(rf"{NAME_PATTERN}(/{NAME_PATTERN})*")
_REMEDY = "Check Vault and the broker's token, or run `enclave broker secret source` again."
_WRITE_URL = (
    "Write https://HOST:PORT. Plain http:// will do for a loopback address, such as 127.0.0.1."
)
_MAKE_ANOTHER = (
    "Make one with `vault token create -orphan -policy=broker -period=24h`, "
    "and give it to `enclave broker secret source`."
)


class VaultSource(msgspec.Struct, frozen=True, kw_only=True):
    """Where a Vault is, and the broker's token for it."""

    url: str
    token: str
    mount: str = "secret"
    prefix: str = "enclave"
    ca: str | None = None  # PEM, in place of the system's roots

    def __repr__(self) -> str:
        return f"VaultSource(url={self.url!r})"


class Version(msgspec.Struct):
    """Vault's own record of one value of a secret."""

    version: int
    created_time: datetime


class _Entry(msgspec.Struct):
    metadata: Version
    data: dict[str, Any] = {}


class _Listing(msgspec.Struct):
    keys: list[str]


class _Mount(msgspec.Struct):
    path: str
    type: str
    options: dict[str, str] | None = None


class _Token(msgspec.Struct):
    expire_time: str | None = None
    creation_ttl: int = 0
    renewable: bool = False
    period: int = 0  # not shown for a token that takes its period from a role
    explicit_max_ttl: int = 0
    num_uses: int = 0


class _Renewal(msgspec.Struct):
    lease_duration: int


class _Reply(msgspec.Struct):
    data: msgspec.Raw = msgspec.Raw(b"null")
    auth: _Renewal | None = None
    errors: list[str] | None = None


class Vault:
    """A client. It returns None only if Vault says that a secret is absent; all else raises."""

    def __init__(self, source: VaultSource) -> None:
        server = parse_url(source.url, "Vault's address", _WRITE_URL, schemes=("https", "http"))
        if server.scheme == "http" and not server.is_loopback:
            raise BadInput("That is not a safe address for Vault.", _WRITE_URL)
        self._server, self.url, self.source = server, server.origin, source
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
        return f"{self.source.mount}/{self.source.prefix}/{agent}/{name}"

    async def version(self, agent: str, name: str) -> Version | None:
        """Reads no value, so that a renewal does not show as a read in Vault's audit log."""
        entry = await self._kv("GET", "subkeys", f"{agent}/{name}", _Entry)
        return entry.metadata if entry else None

    async def read(self, agent: str, name: str) -> tuple[Version, bytes] | None:
        """The latest value, under the rule that `secret set` has for line ends."""
        if (entry := await self._kv("GET", "data", f"{agent}/{name}", _Entry)) is None:
            return None
        what, text = f"In Vault, {agent}/{name}", entry.data.get(FIELD)
        try:
            if not isinstance(text, str):
                remedy = f"Write it with `vault kv put PATH {FIELD}=-`."
                raise BadInput(f"{what} has no field {FIELD} with text.", remedy)
            if "\ufffd" in text:  # what Vault makes of each byte that is not UTF-8
                raise BadInput(
                    f"{what} was written as UTF-16 or binary data, which Vault cannot keep whole.",
                    "Write it again as UTF-8 text, or in base64.",
                )
            raw = entry.data.get("raw") in (True, "true")
            return entry.metadata, secret_from_saved(text.encode(), what, raw=raw)
        except BadInput as problem:
            raise Refused("unusable-secret", problem.cause, problem.remedy) from None

    async def children(self, folder: str = "") -> list[str]:
        """The agents or, of one agent, the secrets. Vault ends a folder's name with a slash."""
        listing = await self._kv("LIST", "metadata", folder, _Listing)
        shape = re.compile(NAME_PATTERN if folder else f"{NAME_PATTERN}/")
        return [key.rstrip("/") for key in listing.keys if shape.fullmatch(key)] if listing else []

    async def check(self, secrets: Sequence[tuple[str, str]]) -> None:
        """Find now what would otherwise fail a run later. It reads no value."""
        await self.renew_token()
        await self._check_engine()
        await self._check_allowed("LIST", "metadata", "")
        if not secrets:  # then try a secret that is there, or else any name
            agent = next(iter(await self.children()), "AGENT")
            secrets = [(agent, "NAME")]
        for agent, name in secrets:
            for kind in ("subkeys", "data"):
                await self._check_allowed("GET", kind, f"{agent}/{name}")

    async def renew_token(self) -> None:
        """Keep the token alive, and raise BadInput if renewing cannot do that for good."""
        status, body = await self._request("GET", "auth/token/lookup-self")
        if status == HTTPStatus.FORBIDDEN:
            await self._request("POST", "auth/token/renew-self")  # its policy may allow just this
            raise BadInput(
                "Vault does not know the token, or its policies lack `default` (status 403).",
                _MAKE_ANOTHER,
            )
        token = _parse(status, body, _Token, "the token")
        if token.num_uses:
            raise _unfit_token("has a limited number of uses")
        if token.expire_time is None:
            return
        if not token.renewable:
            raise _unfit_token("expires, and cannot be renewed")
        asked = token.creation_ttl - 1  # a periodic token gets its period, whatever is asked
        status, body = await self._request("POST", "auth/token/renew-self", {"increment": asked})
        if (renewal := _reply(body).auth) is None:
            raise _outage(f"answered {status} when the broker renewed its token")
        if token.explicit_max_ttl or not (token.period or renewal.lease_duration > asked):
            raise _unfit_token("will expire at its maximum TTL, however often it is renewed")
        if renewal.lease_duration < SHORTEST_PERIOD:
            raise _unfit_token(f"has a period under {SHORTEST_PERIOD} s, so it could lapse")

    async def _check_engine(self) -> None:
        """In a KV version 1 engine, every path that we ask for would merely seem absent."""
        mount = self.source.mount
        status, body = await self._request("GET", f"sys/internal/ui/mounts/{mount}")  # as its CLI
        if status == HTTPStatus.FORBIDDEN:
            raise BadInput(
                f"Vault has no engine at {mount} that the token may use.",
                "Check --mount against `vault secrets list`, and the token's policy.",
            )
        engine = _parse(status, body, _Mount, "the engine")
        if not f"/{mount}/".endswith(f"/{engine.path}"):  # a namespace may come first
            raise BadInput(
                f"{mount} is a path inside the engine {engine.path!r:.80}.",
                "Give the engine alone as --mount, and the rest in --prefix.",
            )
        if (engine.type, (engine.options or {}).get("version")) != ("kv", "2"):
            raise BadInput(
                f"The engine at {mount} is not KV version 2.",
                f"Choose another with --mount, or upgrade a KV version 1 engine with "
                f"`vault kv enable-versioning {mount}`.",
            )

    async def _check_allowed(self, method: str, kind: str, rest: str) -> None:
        folder = f"{self.source.mount}/{kind}/{self.source.prefix}"
        query = f"?version={_ABSENT_VERSION}" if rest else ""
        status, _ = await self._request(method, f"{folder}/{rest}{query}")
        if status == HTTPStatus.FORBIDDEN:
            capability = "read" if rest else "list"
            raise BadInput(
                f"The token may not {capability} {folder}/{rest}.",
                f'Add to its policy: path "{folder}/*" {{ capabilities = ["{capability}"] }}',
            )
        await self._kv(method, kind, rest + query, msgspec.Raw)

    async def _kv(self, method: str, kind: str, rest: str, shape: type[T]) -> T | None:
        path = f"{self.source.mount}/{kind}/{self.source.prefix}/{rest}"
        status, body = await self._request(method, path)
        reply = _reply(body)
        # A missing mount is a 404 too, but names an error. A deleted version has metadata.
        if status == HTTPStatus.NOT_FOUND and (reply.errors == [] or bytes(reply.data) != b"null"):
            return None
        return _parse(status, body, shape, kind)

    async def _request(self, method: str, path: str, json: object = None) -> tuple[int, bytes]:
        try:
            reply = await requests.request(
                method,
                self._server,
                f"/v1/{path}",
                tls=self._tls,
                limit=MAX_REPLY_BYTES,
                timeout=TIMEOUT,
                body=None if json is None else msgspec.json.encode(json),
                headers={"X-Vault-Token": self.source.token, "Content-Type": "application/json"},
            )
        except requests.UntrustedServer:  # its reason would name the host
            raise _outage("cannot be reached: its certificate is not trusted") from None
        except requests.RequestFailed as failure:
            raise _outage(f"cannot be reached: {failure}") from None
        return reply.status, reply.body


def _reply(body: bytes) -> _Reply:
    with suppress(*_UNREADABLE):
        return msgspec.json.decode(body, type=_Reply)
    return _Reply()


def _unfit_token(why: str) -> BadInput:
    return BadInput(f"The Vault token {why}.", _MAKE_ANOTHER)


def _parse(status: int, body: bytes, shape: type[T], what: str) -> T:
    if status == HTTPStatus.OK:
        with suppress(*_UNREADABLE):
            return msgspec.json.decode(_reply(body).data, type=shape)
    raise _outage(f"gave no usable answer for {what} (status {status})")


def _outage(what: str) -> Unavailable:
    return Unavailable(f"The broker's Vault {what}.", _REMEDY)  # hosts read this: no address
