"""Gets, keeps and renews the OAuth access tokens that the relay spends. They stay in memory."""

import asyncio
import hashlib
import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, NamedTuple
from urllib.parse import urlencode, urlsplit

import aiohttp
import msgspec

from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.relay.refusals import as_refusal
from attest.relay.screening import Headers, Screened
from attest.relay.upstream import Upstreams

FETCH_SECONDS = 30.0
RETRY_AFTER = 2.0  # seconds for which a failure stands, so that no agent can flood the endpoint
DROP_EVERY = 60.0  # seconds, likewise: an agent may know a call that always gets a 401
_RENEW_AHEAD = 300.0  # seconds, or half of a shorter lifetime
_UNSTATED_LIFETIME = 300.0
_LONGEST_LIFETIME = 86400.0
_MAX_REPLY_BYTES = 64 * 1024
# RFC 6749 section 5.2. Any other word of the endpoint's could quote the secret.
_ERROR = re.compile(
    rb'"error"\s*:\s*"(invalid_(?:request|client|grant|scope|resource)'
    rb'|unauthorized_client|unsupported_grant_type|access_denied)"'
)
_ENTRA_CODE = re.compile(rb"AADSTS[0-9]{5,7}\b")


class TokenRequest(NamedTuple):
    """What a kind sends to the rule's token endpoint."""

    form: Mapping[str, str]
    headers: Headers = ()


class _Reply(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    token_type: Annotated[str, msgspec.Meta(pattern=r"\A(?i:bearer)\Z")] = "Bearer"  # noqa: S105
    expires_in: Annotated[float, msgspec.Meta(gt=0)] = _UNSTATED_LIFETIME


class _Held:
    """The state of one client's token. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.token = ""
        self.expires = self.next_fetch = self.next_drop = 0.0
        self.failure: Refused | None = None  # of the last fetch
        self.fetching: asyncio.Task[None] | None = None


class AccessTokens:
    """However many calls need a token, one request at a time goes to its endpoint."""

    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._held: dict[Hashable, _Held] = {}

    async def get(
        self, rule: RelayRule, name: str, secret: bytes, ask: Callable[[], TokenRequest]
    ) -> tuple[str, Callable[[], None]]:
        """A current token, and a function that drops it. `ask` runs in a thread, if at all."""
        endpoint = rule.token_url, rule.token_ca, rule.token_private, rule.client_auth
        key = name, hashlib.sha256(secret).digest(), rule.identity, endpoint
        now = time.monotonic()
        if key not in self._held:
            self._held = {k: each for k, each in self._held.items() if _is_of_use(each, now)}
        held = self._held.setdefault(key, _Held())
        if now >= held.next_fetch and not held.fetching:
            held.fetching = asyncio.create_task(self._renew(held, rule, ask))
        if now >= held.expires:  # until then, the old token serves while the new one is fetched
            if held.fetching:
                await asyncio.shield(held.fetching)
            if failure := held.failure:
                raise Refused(failure.code, failure.cause, failure.remedy)
        token = held.token

        def forget() -> None:
            if held.token == token and not held.failure and time.monotonic() >= held.next_drop:
                held.expires = held.next_fetch = 0.0
                held.next_drop = time.monotonic() + DROP_EVERY

        return token, forget

    async def close(self) -> None:
        fetching = [held.fetching for held in self._held.values() if held.fetching]
        for task in fetching:
            task.cancel()
        await asyncio.gather(*fetching, return_exceptions=True)

    async def _renew(self, held: _Held, rule: RelayRule, ask: Callable[[], TokenRequest]) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                reply = await self._fetch(rule, await asyncio.to_thread(ask))
        except Exception as error:  # noqa: BLE001 (it becomes the refusal of the calls that wait)
            held.failure, held.next_fetch = _failure(error), time.monotonic() + RETRY_AFTER
        else:
            lifetime = min(reply.expires_in, _LONGEST_LIFETIME)
            held.token, held.failure = reply.access_token, None
            held.expires = began + lifetime - min(_RENEW_AHEAD, lifetime) / 10  # time to arrive
            held.next_fetch = began + lifetime - min(_RENEW_AHEAD, lifetime / 2)
        finally:
            held.fetching = None

    async def _fetch(self, rule: RelayRule, asked: TokenRequest) -> _Reply:
        endpoint, body = rule.token_endpoint, urlencode(asked.form).encode()
        assert endpoint  # noqa: S101 (for the type checker)
        form = ("Content-Type", "application/x-www-form-urlencoded")
        headers = [*asked.headers, form, ("Accept", "application/json")]
        path = urlsplit(rule.token_url or "").path
        request = Screened(endpoint.host, endpoint.port, "POST", path, "", headers, len(body))
        async with await self._upstreams.send(endpoint, request, body, lambda: None) as reply:
            data = await _read_start(reply.content)
        if reply.status != 200:
            raise _declined(reply.status, data)
        try:
            return msgspec.json.decode(data, type=_Reply, strict=False)  # Entra v1 quotes numbers
        except (ValueError, RecursionError):
            raise Refused(
                "token-refused",
                "The token endpoint's answer holds no bearer token.",
                "The owner can check `token_url`.",
            ) from None


def _is_of_use(held: _Held, now: float) -> bool:
    return bool(held.fetching) or now < max(held.expires, held.next_fetch, held.next_drop)


async def _read_start(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(_MAX_REPLY_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


def _declined(status: int, data: bytes) -> Refused:
    words = [str(status), *(word.decode() for word in _ERROR.findall(data)[:1])]
    words += [word.decode() for word in _ENTRA_CODE.findall(data)[:1]]
    cause = f"The token endpoint gave the relay no token ({', '.join(words)})."
    if status == 429 or status >= 500:
        return Refused("upstream-failed", cause, "Try again.")
    return Refused("token-refused", cause, "The owner can check the secret and the relay's rule.")


def _failure(error: Exception) -> Refused:
    refusal = as_refusal(error)
    if isinstance(error, Refused) and error.code != "upstream-not-public":
        return refusal
    remedy = refusal.remedy.replace("`ca`", "`token_ca`").replace("private =", "token_private =")
    return Refused(refusal.code, f"At the token endpoint: {refusal.cause}", remedy)
