"""`POST /v1/responses` and its count of tokens, for requests that carry every turn."""

import json
import time
from collections.abc import Iterator

import msgspec

from sim.model_api.rules import Function, Json, Message, Part, Reply, reply, text_of, words


class _Item(msgspec.Struct):
    type: str = "message"
    role: str = "assistant"
    content: str | list[Part] | None = None
    name: str = ""
    output: str | list[Part] | None = None

    def read(self) -> Message:
        if self.type == "function_call_output":
            return Message("tool", text_of(self.output))
        called = (self.name,) if self.type == "function_call" else ()
        return Message(self.role, text_of(self.content), called)


class _Request(msgspec.Struct):
    model: str
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Function] | None = None
    tool_choice: str | Function | None = None
    stream: bool | None = None
    # The stand-in stores nothing, so it refuses a request that refers to stored turns.
    previous_response_id: None = None
    conversation: None = None

    def reply(self) -> Reply:
        given = self.input
        items = [_Item(role="user", content=given)] if isinstance(given, str) else given
        messages = [Message("system", self.instructions or ""), *(item.read() for item in items)]
        return reply(messages, self.tools or [], self.tool_choice)


def count_tokens(body: bytes, _number: int) -> Json:
    """The input tokens that `answer` would report."""
    said = msgspec.json.decode(body, type=_Request).reply()
    return {"object": "response.input_tokens", "input_tokens": said.tokens_read}


def answer(body: bytes, number: int) -> Json | list[str]:
    """The response, or the events of its stream."""
    asked = msgspec.json.decode(body, type=_Request)
    said = asked.reply()
    part = {"type": "output_text", "text": said.text, "annotations": []}
    output: list[Json] = [
        {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id}
        | {"name": name, "arguments": arguments}
        for call_id, name, arguments in said.calls
    ] or [{"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}]
    response = {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": int(time.time()),
        "model": "stand-in",
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": said.tokens_read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": said.tokens_written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": said.tokens_read + said.tokens_written,
        },
    }
    if not asked.stream:
        return response
    events = [
        {"type": f"response.{kind}", "sequence_number": n} | fields
        for n, (kind, fields) in enumerate(_events(response))
    ]
    return [f"event: {event['type']}\ndata: {json.dumps(event)}" for event in events]


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun = {"status": "in_progress"}
    yield "created", {"response": response | begun | {"output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index}
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        yield "output_item.added", place | {"item": item | begun | empty}
        for kind, fields in _call_events(item) if is_call else _text_events(*item["content"]):
            yield kind, place | {"item_id": item["id"]} | fields
        yield "output_item.done", place | {"item": item}
    yield "completed", {"response": response}


def _call_events(call: Json) -> Iterator[tuple[str, Json]]:
    for word in words(call["arguments"]):
        yield "function_call_arguments.delta", {"delta": word}
    yield "function_call_arguments.done", {"name": call["name"], "arguments": call["arguments"]}


def _text_events(part: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"content_index": 0}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    for word in words(part["text"]):
        yield "output_text.delta", place | {"delta": word, "logprobs": []}
    yield "output_text.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}
