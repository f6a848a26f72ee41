"""Secrets' values from a KV version 2 engine."""

import re
from collections.abc import Sequence
from datetime import datetime
from http import HTTPStatus
from typing import Any

import msgspec

from attest.base.secret_text import secret_from_saved
from attest.broker.store.schema import T
from attest.broker.vault.api import Api
from attest.broker.vault.sessions import LoginSession, TokenSession
from attest.broker.vault.source import VaultSource
from attest.errors import BadInput, Refused
from attest.evidence.messages import NAME_PATTERN

FIELD = "value"

_ABSENT_VERSION = 2**31 - 1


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


class Vault:
    """A client. It returns None only if Vault says that a secret is absent; all else raises."""

    def __init__(self, source: VaultSource) -> None:
        api, login = Api(source), source.login
        source.check()
        self.url, self.source = api.url, source
        self._session = LoginSession(api, login) if login else TokenSession(api, source.token)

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
        await self._session.check()
        await self._check_engine()
        await self._check_allowed("LIST", "metadata", "")
        if not secrets:  # then try a secret that is there, or else any name
            agent = next(iter(await self.children()), "AGENT")
            secrets = [(agent, "NAME")]
        for agent, name in secrets:
            for kind in ("subkeys", "data"):
                await self._check_allowed("GET", kind, f"{agent}/{name}")

    async def keep_alive(self) -> None:
        """Renew the token, or log in if that is due. `serve` calls this every minute."""
        await self._session.keep_alive()

    async def _check_engine(self) -> None:
        """In a KV version 1 engine, every path that we ask for would merely seem absent."""
        mount = self.source.mount
        reply = await self._session.request("GET", f"sys/internal/ui/mounts/{mount}")  # as its CLI
        if reply.forbidden:
            raise BadInput(
                f"Vault has no engine at {mount} that the token may use.",
                "Check --mount against `vault secrets list`, and the token's policy.",
            )
        engine = reply.data(_Mount, "the engine")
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
        reply = await self._session.request(method, f"{folder}/{rest}{query}")
        if reply.forbidden:
            capability = "read" if rest else "list"
            raise BadInput(
                f"The token may not {capability} {folder}/{rest}.",
                f'Add to its policy: path "{folder}/*" {{ capabilities = ["{capability}"] }}',
            )
        await self._kv(method, kind, rest + query, msgspec.Raw)

    async def _kv(self, method: str, kind: str, rest: str, shape: type[T]) -> T | None:
        path = f"{self.source.mount}/{kind}/{self.source.prefix}/{rest}"
        reply = await self._session.request(method, path)
        # A missing mount is a 404 too, but names an error. A deleted version has metadata.
        absent = reply.body.errors == [] or bytes(reply.body.data) != b"null"
        if reply.status == HTTPStatus.NOT_FOUND and absent:
            return None
        return reply.data(shape, kind)
