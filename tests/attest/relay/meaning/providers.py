"""Replies in each provider's published format. Every call uses 30 tokens in and 12 out."""

import asyncio
import base64
import json
import struct
import zlib

from aiohttp import web

TOKENS_IN, TOKENS_OUT = 30, 12
TOKENS = TOKENS_IN + TOKENS_OUT
TEXT = "Hello."
JSON, SSE, AWS = "application/json", "text/event-stream", "application/vnd.amazon.eventstream"

CHAT_USAGE = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}
RESPONSE_USAGE = {"input_tokens": 30, "output_tokens": 12, "total_tokens": 42}
CLAUDE_INPUT = {"input_tokens": 5, "cache_creation_input_tokens": 10, "cache_read_input_tokens": 15}
GEMINI_USAGE = {
    "promptTokenCount": 30,
    "cachedContentTokenCount": 20,
    "candidatesTokenCount": 2,
    "thoughtsTokenCount": 10,
    "totalTokenCount": 42,
}
CONVERSE_USAGE = {
    "inputTokens": 5,
    "cacheReadInputTokens": 15,
    "cacheWriteInputTokens": 10,
    "outputTokens": 12,
    "totalTokens": 42,
}


def whole(document):
    return JSON, [json.dumps(document).encode()]


def server_sent(events, end="\n"):
    def lines(event):
        named = [f"event: {event['type']}"] if isinstance(event, dict) and "type" in event else []
        return [*named, f"data: {event if isinstance(event, str) else json.dumps(event)}", "", ""]

    return SSE, [end.join(lines(event)).encode() for event in events]


def aws_event(kind, payload):
    fields = {":event-type": kind, ":content-type": JSON, ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def chat(body, text=TEXT):
    head = {"id": "c", "created": 1, "model": "small"}
    said = {"role": "assistant", "content": text}
    if not body.get("stream"):
        choice = {"index": 0, "message": said, "finish_reason": "stop"}
        return whole(head | {"choices": [choice], "usage": CHAT_USAGE})
    events = [head | {"choices": [{"index": 0, "delta": said}], "usage": None}]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": CHAT_USAGE})
    return server_sent([*events, "[DONE]"])


def response(body, text=TEXT):
    part = {"type": "output_text", "text": text, "annotations": []}
    output = [{"type": "message", "id": "m", "role": "assistant", "content": [part]}]
    done = {"id": "r", "output": output, "usage": RESPONSE_USAGE, "metadata": {"usage": "none"}}
    if not body.get("stream"):
        return whole(done)
    return server_sent(
        [
            {"type": "response.created", "response": {"id": "r", "output": [], "usage": None}},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": done, "sequence_number": 2},
        ]
    )


def embedding(body, text=TEXT):
    data = [{"index": 0, "embedding": [0.5] * len(text)}]
    return whole(
        {"data": data, "model": "small", "usage": {"prompt_tokens": 30, "total_tokens": 30}}
    )


def claude_events(text):
    start = {"id": "m", "type": "message", "role": "assistant", "content": [], "model": "small"}
    return [
        {
            "type": "message_start",
            "message": start | {"usage": CLAUDE_INPUT | {"output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 12, "input_tokens": None},
        },
        {"type": "message_stop"},
    ]


def message(body, text=TEXT):
    if body.get("stream"):
        return server_sent(claude_events(text))
    content, usage = [{"type": "text", "text": text}], CLAUDE_INPUT | {"output_tokens": 12}
    return whole({"type": "message", "role": "assistant", "content": content, "usage": usage})


def gemini_chunks(text):
    said = {"content": {"role": "model", "parts": [{"text": text}]}}
    return [
        {"candidates": [said], "usageMetadata": {"promptTokenCount": 30, "totalTokenCount": 30}},
        {"candidates": [said | {"finishReason": "STOP"}], "usageMetadata": GEMINI_USAGE},
    ]


def converse(body, text=TEXT):
    output = {"message": {"role": "assistant", "content": [{"text": text}]}}
    return whole({"output": output, "stopReason": "end_turn", "usage": CONVERSE_USAGE})


def converse_stream(body, text=TEXT):
    return AWS, [
        aws_event("messageStart", {"role": "assistant"}),
        aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}),
        aws_event("messageStop", {"stopReason": "end_turn"}),
        aws_event("metadata", {"usage": CONVERSE_USAGE, "metrics": {"latencyMs": 1}}),
    ]


def invoke_stream(body, text=TEXT):
    """As for Claude, Bedrock's own counts leave the cache out."""
    is_claude = "anthropic_version" in body
    events = claude_events(text) if is_claude else [{"generation": text}, {"generation": ""}]
    counts = {"inputTokenCount": 5 if is_claude else 30, "outputTokenCount": 12}
    events[-1] |= {"amazon-bedrock-invocationMetrics": counts}
    wrapped = ({"bytes": base64.b64encode(json.dumps(each).encode()).decode()} for each in events)
    return AWS, [aws_event("chunk", each) for each in wrapped]


def invoke(body, text=TEXT):
    return message(body, text) if "anthropic_version" in body else whole({"generation": text})


REPLIES = {  # by the end of the path
    "/chat/completions": chat,
    "/responses": response,
    "/embeddings": embedding,
    "/messages": message,
    ":generateContent": lambda body, text=TEXT: whole(gemini_chunks(text)[-1]),
    ":streamGenerateContent": lambda body, text=TEXT: server_sent(gemini_chunks(text), "\r\n"),
    ":batchEmbedContents": lambda body: whole({"embeddings": [{"values": [0.5]}]}),
    "/converse": converse,
    "/converse-stream": converse_stream,
    "/invoke": invoke,
    "/invoke-with-response-stream": invoke_stream,
}


def reply_to(path, body, *text):
    """The headers and the pieces of the reply."""
    [answer] = [answer for end, answer in REPLIES.items() if path.endswith(end)]
    kind, pieces = answer(body, *text)
    headers = {"Content-Type": kind}
    if path.endswith("/invoke"):
        headers["X-Amzn-Bedrock-Input-Token-Count"] = "5" if "anthropic_version" in body else "30"
        headers["X-Amzn-Bedrock-Output-Token-Count"] = "12"
    return headers, pieces


class Provider:
    """An upstream's `reply`. It keeps each body, and answers only while `open` is set."""

    def __init__(self):
        self.bodies, self.open = [], asyncio.Event()
        self.open.set()

    async def __call__(self, request):
        self.bodies.append(body := json.loads(await request.content.read()))
        await self.open.wait()
        headers, pieces = reply_to(request.path, body)
        if headers["Content-Type"] == JSON:
            return web.Response(body=pieces[0], headers=headers)
        stream = web.StreamResponse(headers=headers)
        await stream.prepare(request)
        for piece in pieces:
            await stream.write(piece)
        return stream
