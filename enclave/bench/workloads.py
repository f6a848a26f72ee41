"""The built-in suite, which runs inside whatever is measured. It is an ordinary program.

Each workload lies between two lines of output, which are timed from outside. The second line
holds its answer. Sizes are for about a third of a second each, and a tenth of that when quick.
"""

import hashlib
import http.client
import json
import os
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

HOST = "localhost"
EVENT = b"data: " + b"x" * 120 + b"\n\n"
TOOL = {
    "type": "function",
    "function": {"name": "total", "parameters": {"properties": {"customer": {"type": "integer"}}}},
}


def _cpu(scale: int) -> object:
    state = 1
    for number in range(scale * 300_000):
        state = (state * 31 + number) % 1_000_003
    return state


def _memory(scale: int) -> object:
    """Fresh pages, then scattered reads of them."""
    block = bytearray(range(256)) * (scale * 80_000)
    return sum(block[n * 1_299_709 % len(block)] for n in range(scale * 60_000))


def _system_calls(scale: int) -> object:
    reader, writer = os.pipe()
    moved = 0
    for _ in range(scale * 10_000):
        os.write(writer, b"ping")
        moved += len(os.read(reader, 4))
    return moved


def _files(scale: int) -> object:
    checksum, block = 0, bytes(range(256)) * 128
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(scale):
            paths = [Path(folder, str(number)) for number in range(300)]
            for path in paths:
                path.write_bytes(block)
            for path in paths:
                checksum = zlib.crc32(path.read_bytes(), checksum + path.stat().st_size)
                path.unlink()
    return checksum


def _tls(scale: int) -> object:
    """A new connection and handshake for each request."""
    digest = hashlib.sha256()
    for number in range(scale * 10):
        with closing(_model()) as model:
            reply = json.load(_chat(model, [{"role": "user", "content": str(number)}]))
        digest.update(reply["choices"][0]["message"]["content"].encode())
    return digest.hexdigest()


def _streaming(scale: int) -> object:
    """Small events, a TLS record each, as a model streams its tokens."""
    address = (HOST, int(os.environ["STREAM_PORT"]))
    with _CONTEXT.wrap_socket(socket.create_connection(address), server_hostname=HOST) as stream:
        stream.sendall(b"%d\n" % (scale * 3000))
        events = sum(line.startswith(b"data: ") for line in stream.makefile("rb"))
    if events != scale * 3000:
        raise SystemExit(f"The stream was cut short after {events} events.")
    return events


def _subprocesses(scale: int) -> object:
    commands = ([sys.executable, "-c", f"print({n} * 7)"] for n in range(max(1, scale * 3 // 2)))
    return sum(int(subprocess.check_output(command)) for command in commands)


def _agent_loop(scale: int) -> object:
    """Each turn asks the model, runs its tool call on a database, and streams the answer."""
    digest = hashlib.sha256()
    with (
        closing(sqlite3.connect(":memory:")) as orders,
        closing(_model()) as model,
        tempfile.TemporaryFile() as transcript,
    ):
        orders.execute("create table orders (customer, amount)")
        orders.executemany("insert into orders values (?, ?)", ((n % 50, n) for n in range(5000)))
        for turn in range(scale * 12):
            messages = [{"role": "user", "content": f"customer: {turn % 50}"}]
            reply = json.load(_chat(model, messages, tools=[TOOL]))["choices"][0]["message"]
            (call,) = reply["tool_calls"]
            query = "select sum(amount) from orders where customer = :customer"
            (total,) = orders.execute(query, json.loads(call["function"]["arguments"])).fetchone()
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": str(total)}]
            for line in _chat(model, messages, tools=[TOOL], stream=True):
                if line.startswith(b"data: {"):
                    text = json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
                    digest.update(text.encode())
            os.write(transcript.fileno(), json.dumps(messages).encode())
    return digest.hexdigest()


def _model() -> http.client.HTTPSConnection:
    return http.client.HTTPSConnection(HOST, int(os.environ["MODEL_PORT"]), context=_CONTEXT)


def _chat(
    model: http.client.HTTPSConnection, messages: list[Any], **options: object
) -> http.client.HTTPResponse:
    body = json.dumps({"model": "stand-in", "messages": messages, **options}).encode()
    key = {"Authorization": f"Bearer {os.environ['MODEL_KEY']}"}
    model.request("POST", "/v1/chat/completions", body, key)
    response = model.getresponse()
    if response.status != 200:
        raise SystemExit(f"The model answered {response.status}.")
    return response


_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

WORKLOADS: dict[str, Callable[[int], object]] = {
    "cpu": _cpu,
    "memory": _memory,
    "syscalls": _system_calls,
    "files": _files,
    "tls": _tls,
    "streaming": _streaming,
    "subprocess": _subprocesses,
    "agent-loop": _agent_loop,
}


def main(scale: str, *names: str) -> None:
    """Run the named workloads, each between its two lines of output."""
    _CONTEXT.load_verify_locations("ca.pem")
    "warm".encode("idna")  # import the codec now, so that no workload pays for it
    for name in names:
        # Not `os.write`: on a masked console that line would wait for the GIL, and so start the
        # clock late, in our favour. A flush has left the enclave when it returns.
        print(f"begin {name}", flush=True)
        print(f"end {name} {WORKLOADS[name](int(scale))}", flush=True)
