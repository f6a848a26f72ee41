"""The stand-in's server: its certificate, its key and its routes."""

import hmac
import ssl
from typing import Self

import msgspec
from aiohttp import web

from attest.base.certificates import Credential, server_extensions
from sim.model_api import chat, responses

MAX_REQUEST = 4 << 20

_APIS = {
    "/v1/chat/completions": chat.answer,
    "/v1/responses": responses.answer,
    "/v1/responses/input_tokens": responses.count_tokens,
}


class ModelApi:
    """Serves Chat Completions and Responses as `host`, on 127.0.0.1, within `async with`.

    A client must trust `ca_pem`. `requests` counts those answered, `refused` those with a bad key.
    """

    def __init__(self, key: str, host: str = "api.openai.com") -> None:
        if not key:
            raise ValueError("the stand-in needs a key to insist on")
        self._authorization = f"Bearer {key}".encode()
        authority = Credential.create("Throwaway CA of the model stand-in", ca=True)
        self._leaf = Credential.create("Stand-in", authority, extensions=server_extensions(host))
        self.ca_pem = authority.certificate_pem
        self.requests = 0
        self.refused = 0

    async def __aenter__(self) -> Self:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._leaf.load_into(context)
        application = web.Application(client_max_size=MAX_REQUEST)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=context).start()
        self.port: int = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(given, self._authorization):
            self.refused += 1
            return _error(401, "invalid_api_key", "The API key is missing or wrong.")
        if request.method != "POST" or request.path not in _APIS:
            return _error(404, "unknown_url", f"The stand-in has only POST {', '.join(_APIS)}.")
        body = await request.read()
        try:
            answer = _APIS[request.path](body, self.requests + 1)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _error(400, "invalid_request", f"The request cannot be used: {error}")
        self.requests += 1
        if isinstance(answer, list):
            return await _stream(request, answer)
        return web.json_response(answer)


async def _stream(request: web.Request, events: list[str]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        for event in events:
            await response.write(f"{event}\n\n".encode())
    except ConnectionError:
        pass  # a client may stop listening
    return response


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
