"""`POST /v1/chat/completions`."""

import json
import time
from collections.abc import Iterator

import msgspec

from sim.model_api.rules import Function, Json, Message, Part, reply, text_of, words


class _Tool(msgspec.Struct):
    """A tool on offer, a call of one, or the choice of one: all three name a function."""

    function: Function


class _Message(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[_Tool] | None = None

    def read(self) -> Message:
        called = tuple(call.function.name for call in self.tool_calls or ())
        return Message(self.role, text_of(self.content), called)


class _Request(msgspec.Struct):
    model: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None


def answer(body: bytes, number: int) -> Json | list[str]:
    """The completion, or the events of its stream."""
    asked = msgspec.json.decode(body, type=_Request)
    said = reply(
        [message.read() for message in asked.messages],
        [tool.function for tool in asked.tools or ()],
        asked.tool_choice.function if isinstance(asked.tool_choice, _Tool) else asked.tool_choice,
    )
    message: Json = {"role": "assistant", "content": said.text or None}
    if said.calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in said.calls
        ]
    head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": "stand-in"}
    finish = "tool_calls" if said.calls else "stop"
    read, written = said.tokens_read, said.tokens_written
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if not asked.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage}

    steps = [*((delta, None) for delta in _deltas(message)), ({}, finish)]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": why}]} for delta, why in steps
    ]
    if (asked.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    head["object"] = "chat.completion.chunk"
    return [*(f"data: {json.dumps(head | chunk)}" for chunk in chunks), "data: [DONE]"]


def _deltas(message: Json) -> Iterator[Json]:
    """The message in pieces, with arguments split too, as real providers split them."""
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    for word in words(message["content"] or ""):
        yield {"content": word}
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]}
        for word in words(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}
