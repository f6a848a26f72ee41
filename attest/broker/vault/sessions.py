"""The broker's standing with Vault: a token that it renews, or a login that it repeats."""

import asyncio
import math
import os
import time
from http import HTTPStatus
from pathlib import Path

import msgspec

from attest.base.files import read_text
from attest.broker.vault.api import Api, Reply, outage
from attest.broker.vault.source import TOKEN_FILE_VARIABLE, AppRole, Kubernetes, is_token
from attest.errors import BadInput, Unavailable

SHORTEST_PERIOD = 180  # seconds: the broker renews its token every minute, and may miss a turn
LOGIN_PAUSE = 2.0  # seconds, so that a flood of runs does not become a flood of logins
MAX_JWT_BYTES = 16 * 1024

_USABLE_PART = 0.9  # of a token's life, so that none expires on its way to Vault
_REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN)
_MAKE_ANOTHER = (
    "Make one with `vault token create -orphan -policy=broker -period=24h`, "
    "and give it to `enclave broker secret source`."
)


class _Token(msgspec.Struct):
    expire_time: str | None = None
    creation_ttl: int = 0
    renewable: bool = False
    period: int = 0  # not shown for a token that takes its period from a role
    explicit_max_ttl: int = 0
    num_uses: int = 0


class TokenSession:
    """A token that the owner gave."""

    def __init__(self, api: Api, token: str) -> None:
        self._api, self._token = api, token

    async def request(self, method: str, path: str, json: object = None) -> Reply:
        return await self._api.request(self._token, method, path, json)

    async def check(self) -> None:
        """Raise BadInput unless renewing can keep the token alive for good."""
        await self.keep_alive()

    async def keep_alive(self) -> None:
        """Keep the token alive, and raise BadInput if renewing cannot do that for good."""
        reply = await self.request("GET", "auth/token/lookup-self")
        if reply.forbidden:
            await self.request("POST", "auth/token/renew-self")  # its policy may allow just this
            raise BadInput(
                "Vault does not know the token, or its policies lack `default` (status 403).",
                _MAKE_ANOTHER,
            )
        token = reply.data(_Token, "the token")
        if token.num_uses:
            raise _unfit_token("has a limited number of uses")
        if token.expire_time is None:
            return
        if not token.renewable:
            raise _unfit_token("expires, and cannot be renewed")
        asked = token.creation_ttl - 1  # a periodic token gets its period, whatever is asked
        reply = await self.request("POST", "auth/token/renew-self", {"increment": asked})
        if (renewal := reply.body.auth) is None:
            raise outage(f"answered {reply.status} when the broker renewed its token")
        if token.explicit_max_ttl or not (token.period or renewal.lease_duration > asked):
            raise _unfit_token("will expire at its maximum TTL, however often it is renewed")
        if renewal.lease_duration < SHORTEST_PERIOD:
            raise _unfit_token(f"has a period under {SHORTEST_PERIOD} s, so it could lapse")


class LoginSession:
    """Logs in when first used, as its token nears its end, and when Vault refuses that token."""

    def __init__(self, api: Api, login: AppRole | Kubernetes) -> None:
        self._api, self._login = api, login
        self._logging_in = asyncio.Lock()
        self._token = ""
        self._usable_until = self._tried = -math.inf
        self._failure: tuple[str, str] | None = None

    async def request(self, method: str, path: str) -> Reply:
        token = await self._current()
        reply = await self._api.request(token, method, path)
        # Vault gives a revoked token the same status as a path that its policy forbids.
        if reply.forbidden and (fresh := await self._current(refused=token)) != token:
            return await self._api.request(fresh, method, path)
        return reply

    async def check(self) -> None:
        """Raise BadInput unless Vault takes the login, and takes it again."""
        await self._log_in("the login")
        await self._log_in("a second login, and the broker needs many")

    async def keep_alive(self) -> None:
        """Log in if that is due, so that the log shows a failure before a run meets it."""
        await self._current()

    async def _current(self, refused: str | None = None) -> str:
        async with self._logging_in:
            now = time.monotonic()
            paused, usable = now - self._tried < LOGIN_PAUSE, now < self._usable_until
            if usable and (paused or self._token != refused):
                return self._token
            if not (paused and self._failure):
                try:
                    await self._log_in("the broker's login")
                except (BadInput, Unavailable) as problem:
                    self._failure = problem.cause, problem.remedy
            if self._failure:  # an outage, which running agents outlast, and never a refusal
                raise Unavailable(*self._failure)
            return self._token

    async def _log_in(self, which: str) -> None:
        login, began = self._login, time.monotonic()
        if isinstance(login, AppRole):
            proof = {"role_id": login.role_id, "secret_id": login.secret_id}
            look_at = "both ids, the secret id's TTL and uses, and whether the role is locked out"
        else:
            proof = {"role": login.role, "jwt": _service_account_token()}
            look_at = "the role's name, service account, namespace and audience"
        try:
            reply = await self._api.request("", "POST", f"auth/{login.mount}/login", proof)
        finally:
            self._tried = time.monotonic()
        if reply.status in _REFUSED:  # Vault's own words could quote an id
            remedy = f"Check --auth-mount, {look_at}. Vault's log has the reason."
            raise BadInput(f"Vault refused {which} (status {reply.status}).", remedy)
        if (auth := reply.body.auth) is None or not is_token(auth.client_token):
            raise outage(f"gave no token for {which} (status {reply.status})")
        if auth.num_uses:
            remedy = "Set the role's token_num_uses to 0."
            raise BadInput("The Vault role's tokens have a limited number of uses.", remedy)
        self._token, self._failure = auth.client_token, None
        self._usable_until = began + _USABLE_PART * (auth.lease_duration or math.inf)


def _service_account_token() -> str:
    """Read afresh for each login, because the kubelet replaces the file."""
    remedy = f"In the broker's environment, set {TOKEN_FILE_VARIABLE} to a projected token's file."
    try:
        path = Path(os.environ[TOKEN_FILE_VARIABLE])
        return read_text(path, MAX_JWT_BYTES, "the token").strip()
    except (KeyError, BadInput):  # hosts read this: no path
        raise BadInput("The broker cannot read its service account's token.", remedy) from None


def _unfit_token(why: str) -> BadInput:
    return BadInput(f"The Vault token {why}.", _MAKE_ANOTHER)
