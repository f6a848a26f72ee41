"""A local stand-in for an OpenAI-compatible API, over TLS, that insists on its key.

It is no model. Its replies follow from the request by three rules, and its text says so:

1. Offered tools, it calls each one that has not been called since the user last spoke.
2. It fills an argument from a line `name: value` in the user's message, or else by its type.
3. Otherwise it answers by quoting the tools' results, or else the user's message.
"""

import hmac
import json
import re
import ssl
import time
from collections.abc import Iterator
from typing import Any, Self

import msgspec
from aiohttp import web

from attest.base.certificates import Credential, server_extensions

LABEL = "[stand-in, not a model]"
MAX_REQUEST = 4 << 20
MAX_QUOTED = 200

Json = dict[str, Any]


class _Part(msgspec.Struct):
    text: str = ""


class _Property(msgspec.Struct):
    type: str | list[str] = "string"
    enum: list[Any] = []


class _Parameters(msgspec.Struct):
    properties: dict[str, _Property] = {}
    required: list[str] = []


class _Function(msgspec.Struct):
    name: str
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class _Tool(msgspec.Struct):
    """A tool on offer, a call of one, or the choice of one: all three name a function."""

    function: _Function


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class _Request(msgspec.Struct):
    model: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None


class ModelApi:
    """Serves `POST /v1/chat/completions` as `host`, on 127.0.0.1, within `async with`.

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
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _error(404, "unknown_url", "The stand-in has only POST /v1/chat/completions.")
        try:
            asked = msgspec.json.decode(await request.read(), type=_Request)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _error(400, "invalid_request", f"The request cannot be used: {error}")
        self.requests += 1

        message = _reply(asked)
        head = {"id": f"chatcmpl-{self.requests}", "created": int(time.time()), "model": "stand-in"}
        finish = "tool_calls" if "tool_calls" in message else "stop"
        usage = _usage(asked, message)
        if not asked.stream:
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return web.json_response(
                head | {"object": "chat.completion", "choices": [choice], "usage": usage}
            )
        steps = [*((delta, None) for delta in _deltas(message)), ({}, finish)]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": why}]}
            for delta, why in steps
        ]
        if (asked.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        head["object"] = "chat.completion.chunk"
        return await _stream(request, [*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"])


async def _stream(request: web.Request, events: list[str]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        for event in events:
            await response.write(f"data: {event}\n\n".encode())
    except ConnectionError:
        pass  # a client may stop listening
    return response


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


def _reply(asked: _Request) -> Json:
    last = max((n for n, each in enumerate(asked.messages) if each.role == "user"), default=-1)
    question, since = asked.messages[last].text if last >= 0 else "", asked.messages[last + 1 :]
    called = {call.function.name for each in since for call in each.tool_calls or ()}
    functions = [tool.function for tool in asked.tools or () if asked.tool_choice != "none"]
    if isinstance(asked.tool_choice, _Tool):
        functions = [each for each in functions if each.name == asked.tool_choice.function.name]
    elif asked.tool_choice != "required":
        functions = [each for each in functions if each.name not in called]
    if functions:
        calls = [
            {
                "id": f"call_{len(asked.messages)}_{n}",
                "type": "function",
                "function": {"name": each.name, "arguments": _arguments(each.parameters, question)},
            }
            for n, each in enumerate(functions)
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    results = [each.text for each in since if each.role == "tool"]
    source, quoted = ("The tools said", " ".join(results)) if results else ("You said", question)
    return {"role": "assistant", "content": f"{LABEL} {source}: {quoted[:MAX_QUOTED]}"}


def _arguments(parameters: _Parameters, question: str) -> str:
    lines = (line.partition(":") for line in question.splitlines())
    stated = {name.strip().lower().replace(" ", "_"): value.strip() for name, _, value in lines}
    return json.dumps(
        {
            name: _value(wanted, stated.get(name.lower(), ""))
            for name, wanted in parameters.properties.items()
            if name.lower() in stated or name in parameters.required
        }
    )


def _value(wanted: _Property, stated: str) -> object:
    if wanted.enum:
        return stated if stated in wanted.enum else wanted.enum[0]
    digits = re.search(r"-?[0-9]{1,15}(\.[0-9]+)?", stated.replace(",", ""))
    number = float(digits[0]) if digits else 0.0
    values = {"string": stated, "number": number, "integer": int(number), "array": [], "object": {}}
    values["boolean"] = stated.lower() in ("true", "yes")
    kinds = [wanted.type] if isinstance(wanted.type, str) else wanted.type
    return next((values[kind] for kind in kinds if kind in values), None)


def _deltas(message: Json) -> Iterator[Json]:
    """The message in pieces, with arguments split too, as real providers split them."""
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    for word in _words(message["content"] or ""):
        yield {"content": word}
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]}
        for word in _words(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _usage(asked: _Request, message: Json) -> Json:
    """Words stand for tokens."""
    read = sum(len(each.text.split()) for each in asked.messages)
    written = len(list(_deltas(message))) - 1
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
