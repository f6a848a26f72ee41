"""One server that stands in for every provider. Each part first checks the call's credential."""

import asyncio
import base64
import json
import os
import struct
import subprocess
import zlib

from aiohttp import web

from tests.attest.relay.checks import (
    AWS_KEYS,
    CLIENT_SECRET,
    TokenEndpoint,
    check_aws,
    google_account,
)

REGION = "eu-central-1"
COGNITIVE = "https://cognitiveservices.azure.com/.default"
CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"
WORDS = ["one", "two"]
USAGE = {"input_tokens": 3, "output_tokens": 2}


def secret_value(name):
    if name in ("aws", "archive"):
        return json.dumps(AWS_KEYS, indent=4)
    if name == "vertex":
        return google_account()
    return CLIENT_SECRET if name in ("entra", "orders") else f"real-{name}-key+0123456789"


def _require(given, name, form="{}"):
    if given != form.format(secret_value(name)):
        raise web.HTTPUnauthorized(text=f"That is not the key of {name}.")


async def _stream(request, content_type, pieces):
    response = web.StreamResponse(headers={"Content-Type": content_type})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


async def _sse(request, events, end=()):
    lines = [
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
        for each in events
    ]
    return await _stream(request, "text/event-stream", [line.encode() for line in (*lines, *end)])


def _aws_event(kind, payload):
    named = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def _aws_chunks(request, body):
    """The object in an `aws-chunked` body, which must match its trailing checksum."""
    data = b""
    while size := int((parts := body.split(b"\r\n", 1))[0], 16):
        data, body = data + parts[1][:size], parts[1][size + 2 :]
    checksum = base64.b64encode(struct.pack(">I", zlib.crc32(data)))
    assert parts[1].strip() == b"x-amz-checksum-crc32:" + checksum
    assert len(data) == int(request.headers["X-Amz-Decoded-Content-Length"])
    return data


def _message():
    content = [{"type": "text", "text": "one two"}]
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
    return head | {"content": content, "stop_reason": "end_turn", "usage": USAGE}


def _message_events():
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    return [
        {"type": "message_start", "message": _message() | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ]


def _candidate(text, end="STOP"):
    content = {"role": "model", "parts": [{"text": text}]}
    usage = {"promptTokenCount": 3, "candidatesTokenCount": 2, "totalTokenCount": 5}
    return {"candidates": [{"content": content, "finishReason": end}], "usageMetadata": usage}


class Providers:
    """Set an `Upstream`'s reply to this. `repositories` is a folder of bare git repositories."""

    def __init__(self, repositories):
        self.tokens = TokenEndpoint("66666666-7777-8888-9999-000000000000", "triage")
        self.stored, self._repositories = {}, repositories
        self.hosts = {
            "api.openai.com": self._openai,
            "api.anthropic.com": self._anthropic,
            f"bedrock-runtime.{REGION}.amazonaws.com": self._bedrock,
            f"claims-archive.s3.{REGION}.amazonaws.com": self._s3,
            "claims.openai.azure.com": self._azure_openai,
            "claims.services.ai.azure.com": self._foundry,
            "europe-west4-aiplatform.googleapis.com": self._vertex,
            "generativelanguage.googleapis.com": self._gemini,
            "git.example.com": self._git,
            **dict.fromkeys(["maps.example.com", "metrics.example.com"], self._other),
            "orders.example.com": self._other,
            **dict.fromkeys(["login.microsoftonline.com", "oauth2.googleapis.com"]),
            "login.example.com": None,
        }

    async def __call__(self, request):
        assert "enclave-lease" not in f"{request.raw_path} {request.headers}"
        if (provider := self.hosts[request.host]) is None:
            return await self.tokens(request)
        body = b"" if "Upgrade" in request.headers else await request.content.read()
        return await provider(request, body)

    async def _openai(self, request, body):
        _require(request.headers.get("Authorization"), "openai", "Bearer {}")
        if request.path == "/v1/realtime":
            return await self._socket(request, lambda asked: {"type": "error", "error": asked})
        return await self._like_openai(request, body)

    async def _azure_openai(self, request, body):
        self.tokens.check(request, COGNITIVE)
        return await self._like_openai(request, body)

    async def _like_openai(self, request, body):
        head = {"id": "c", "created": 1, "model": "gpt-4o-mini"}
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
        if request.path.endswith("/completions") and json.loads(body).get("stream"):
            chunks = [head | {"choices": [{"index": 0, "delta": {"content": w}}]} for w in WORDS]
            chunks[-1]["choices"][0]["finish_reason"] = "stop"
            return await _sse(request, chunks, ["data: [DONE]\n\n"])
        if request.path.endswith("/responses"):
            events = [{"type": "response.output_text.delta", "delta": word} for word in WORDS]
            return await _sse(request, events)
        if request.path.endswith("/speech"):
            return await _stream(request, "audio/mpeg", [bytes(range(256))] * 4)
        message = {"role": "assistant", "content": "one two"}
        fields = {
            "completions": {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]},
            "embeddings": {"data": [{"index": 0, "object": "embedding", "embedding": [0.5]}]},
            "transcriptions": {"text": "one two"},
        }.get(request.path.rpartition("/")[2])
        return (
            web.json_response(head | fields | {"usage": usage})
            if fields
            else self._rest(request, body)
        )

    def _rest(self, request, body):
        """Files, batches and lists. A file's content is the last upload, in its whole form."""
        if request.content_type == "multipart/form-data":
            self.stored["file"] = body
        if request.path.endswith("/content"):
            return web.Response(body=self.stored["file"])
        if request.path.endswith("/results"):
            return web.Response(text=json.dumps({"custom_id": "a"}) + "\n")
        results = f"https://{request.host}/v1/messages/batches/id-1/results"
        page = {"data": [{"id": "id-1"}], "has_more": False}
        file = {"bytes": 1, "created_at": 1, "filename": "a", "purpose": "batch", "object": "file"}
        batch = {"object": "batch", "completion_window": "24h", "endpoint": "/", "created_at": 1}
        batch |= {"input_file_id": "id-1", "status": "completed", "results_url": results}
        fields = batch if "batches" in request.path else file
        return web.json_response({"id": "id-1", **fields, **page, **USAGE})

    async def _socket(self, request, answer):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_json(answer(message.json()))
        return socket

    async def _anthropic(self, request, body):
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        _require(request.headers.get("X-Api-Key", bearer), "anthropic")
        if request.path == "/v1/messages":
            return await self._like_anthropic(request, body)
        return self._rest(request, body)

    async def _foundry(self, request, body):
        for header in ("X-Api-Key", "Api-Key"):
            _require(request.headers.get(header), "foundry")
        return await self._like_anthropic(request, body)

    async def _like_anthropic(self, request, body):
        if json.loads(body).get("stream"):
            return await _sse(request, _message_events())
        return web.json_response(_message())

    async def _bedrock(self, request, body):
        check_aws(request, body, REGION, "bedrock")
        _, _, self.stored["model"], action = request.raw_path.split("/")
        usage = {"inputTokens": 3, "outputTokens": 2, "totalTokens": 5}
        if action == "converse":
            message = {"role": "assistant", "content": [{"text": "one two"}]}
            reply = {"output": {"message": message}, "stopReason": "end_turn", "usage": usage}
            return web.json_response(reply)
        if action == "invoke":
            return web.json_response(_message())
        if action == "converse-stream":
            deltas = [{"contentBlockIndex": 0, "delta": {"text": word}} for word in WORDS]
            events = [*(("contentBlockDelta", each) for each in deltas)]
            events += [("messageStop", {"stopReason": "end_turn"}), ("metadata", {"usage": usage})]
        else:
            encoded = [base64.b64encode(json.dumps(each).encode()) for each in _message_events()]
            events = [("chunk", {"bytes": each.decode()}) for each in encoded]
        pieces = [_aws_event(*event) for event in events]
        return await _stream(request, "application/vnd.amazon.eventstream", pieces)

    async def _s3(self, request, body):
        check_aws(request, body, REGION, "s3")
        key, query, stored = request.path, request.query, self.stored
        if "aws-chunked" in request.headers.get("Content-Encoding", ""):
            body, stored["chunked"] = _aws_chunks(request, body), True
        if request.method == "PUT":
            stored[key, int(query.get("partNumber", 0))] = body
            return web.Response(headers={"ETag": '"e"'})
        if request.method == "POST":
            if "uploadId" in query:
                stored[key, 0] = b"".join(stored.get((key, n), b"") for n in range(1, 9))
            return web.Response(text="<Result><UploadId>u</UploadId></Result>")
        if key == "/":
            return web.Response(
                text=f"<R><KeyCount>{len(query['continuation-token'])}</KeyCount></R>"
            )
        data = stored[key, 0]
        if "Range" not in request.headers:
            return web.Response(body=data, headers={"ETag": '"e"'})
        start, part = request.http_range.start, data[request.http_range]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return web.Response(status=206, body=part, headers={"Content-Range": span, "ETag": '"e"'})

    async def _vertex(self, request, body):
        self.tokens.check(request, CLOUD_PLATFORM)
        if "/anthropic/" in request.path:
            return await self._like_anthropic(request, body)
        return await self._like_gemini(request)

    async def _gemini(self, request, body):
        if "upload_id" in request.query:  # which is the only credential that such a call has
            assert request.query["upload_id"] == self.stored["upload"]
            assert int(request.headers["X-Goog-Upload-Offset"]) == len(self.stored["file"])
            self.stored["file"] += body
            status = "final" if "finalize" in request.headers["X-Goog-Upload-Command"] else "active"
            size = str(len(self.stored["file"]))
            file = {
                "name": "files/a",
                "sizeBytes": size,
                "displayName": "a",
                "createTime": "2026-01-01T00:00:00.0Z",
                "uri": f"https://{request.host}/v1beta/files/a",
            }
            return web.json_response({"file": file}, headers={"X-Goog-Upload-Status": status})
        _require(request.headers.get("X-Goog-Api-Key") or request.query.get("key"), "gemini")
        if request.path.startswith("/ws/"):
            turn = {"modelTurn": {"parts": [{"text": "one two"}]}, "turnComplete": True}
            replies = {True: {"setupComplete": {}}, False: {"serverContent": turn}}
            return await self._socket(request, lambda asked: replies["setup" in asked])
        if request.path.startswith("/upload/"):
            self.stored |= {"upload": os.urandom(16).hex(), "file": b""}
            url = request.url.update_query(
                upload_id=self.stored["upload"], upload_protocol="resumable"
            )
            return web.json_response({}, headers={"X-Goog-Upload-URL": str(url)})
        return await self._like_gemini(request)

    async def _like_gemini(self, request):
        action = request.path.rpartition(":")[2]
        if action == "streamGenerateContent":
            return await _sse(request, [_candidate("one", None), _candidate("two")])
        replies = {
            "generateContent": _candidate("one two"),
            "countTokens": {"totalTokens": 3},
            "batchEmbedContents": {"embeddings": [{"values": [0.5]}]},
            "predict": {"predictions": [{"embeddings": {"values": [0.5]}}]},
        }
        name = "batches/a" if "batch" in request.path else "files/a"
        return web.json_response(replies.get(action, {"name": name, "files": [{"name": name}]}))

    async def _git(self, request, body):
        pair = base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()
        _require(pair, "git", "x-access-token:{}")
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self._repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        command = ["git", "http-backend"]
        output = await asyncio.to_thread(
            subprocess.check_output, command, input=body, env=environment
        )
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return web.Response(body=content, headers=headers)

    async def _other(self, request, body):
        if request.host == "maps.example.com":
            _require(request.query.get("key"), "maps")
        elif request.host == "metrics.example.com":
            _require(request.headers.get("DD-API-KEY"), "api-key")
            _require(request.headers.get("DD-APPLICATION-KEY"), "application-key")
        else:
            self.tokens.check(request, "orders.read")
        return web.Response(text=request.raw_path)
