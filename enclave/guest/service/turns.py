"""Follows the requests and replies on one connection, so that it can be closed between two.

A server that closes a kept-alive connection races with the client's next request. So while a
service drains, each HTTP/1 reply says `Connection: close`, and the client hangs up by itself.
Until then this only keeps a few bytes of each message, and parses nothing. Whatever it does not
recognise passes unchanged, and counts as under way.
"""

import math
import re

IDLE_SECONDS = 1.0  # of silence, after which a client is unlikely to be sending its next request
STREAM_SECONDS = 3.0  # of silence, for a stream that has no end to wait for

_HEAD_BYTES = 16 * 1024
_LAST_CHUNK = b"0\r\n\r\n"
_REQUEST = re.compile(rb"([A-Z]+) \S+ HTTP/1\.[01]\r\n")
_REPLY = re.compile(rb"HTTP/1\.[01] (\d{3})[^\r\n]*\r\n")
_CONTINUE = re.compile(rb"(?:HTTP/1\.1 10[023][^\r\n]*\r\n(?:[^\r\n]+\r\n)*\r\n)+")
_CONNECTION = re.compile(rb"\r\nconnection:[^\r\n]*", re.IGNORECASE)
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[^\r\n]*chunked[ \t]*\r\n", re.IGNORECASE)
_EVENTS = re.compile(rb"\r\ncontent-type:[ \t]*text/event-stream", re.IGNORECASE)


class _Turn:
    """What the caller sent without a reply, and what the agent then sent without a request."""

    def __init__(self, request: bytes) -> None:
        self.request, self.reply = request, b""  # the start of each
        self.size, self.tail = 0, b""  # of the reply

    def patience(self) -> float:
        request, reply = _REQUEST.match(self.request), _REPLY.match(self.reply)
        if not (request and reply and (end := self.reply.find(b"\r\n\r\n")) > 0):
            return math.inf
        method, status, head = request[1], reply[1], self.reply[: end + 2]
        if method == b"HEAD" or status in (b"204", b"304"):
            is_whole = self.size == end + 4
        elif _CHUNKED.search(head):
            is_whole = self.tail == b"\r\n" + _LAST_CHUNK
        else:
            length = _LENGTH.search(head)
            is_whole = length is not None and self.size == end + 4 + int(length[1])
        if is_whole:
            return IDLE_SECONDS
        return STREAM_SECONDS if method == b"GET" and _EVENTS.search(head) else math.inf


class Turns:
    """Give it all of a connection's plain text, in order."""

    def __init__(self) -> None:
        self.is_draining = False
        self.pieces = 0  # that have passed, so that silence can be told without reading a clock
        self._turn: _Turn | None = None
        self._before: _Turn | None = None
        self._is_upgraded = False

    def from_caller(self, data: bytes) -> bytes:
        """Note what goes to the agent, and return it."""
        self.pieces += 1
        if self._turn is None or self._turn.size:
            self._before, self._turn = self._turn, _Turn(data[:_HEAD_BYTES])
        return data

    def to_caller(self, data: bytes) -> bytes:
        """Note what comes from the agent, and return what to send in its place."""
        self.pieces += 1
        turn = self._turn = self._turn or _Turn(b"")
        interim = b""
        if not turn.size:
            if found := _CONTINUE.match(data):
                interim, data = found[0], data[found.end() :]
            self._is_upgraded |= data.startswith(b"HTTP/1.1 101")
            if self.is_draining and self._begins_a_reply(turn):
                data = _as_last_reply(data)
            turn.reply = data[:_HEAD_BYTES]
        turn.size += len(data)
        turn.tail = (turn.tail + data[-7:])[-7:]
        return interim + data

    def patience(self) -> float:
        """For how many seconds the connection must be silent before a drain may leave it."""
        if self._is_upgraded:
            return STREAM_SECONDS
        return self._turn.patience() if self._turn else IDLE_SECONDS

    @property
    def is_between_requests(self) -> bool:
        """Whether the last request has had its whole reply, so that a hang-up cuts nothing."""
        return self._turn is not None and self.patience() == IDLE_SECONDS

    def _begins_a_reply(self, turn: _Turn) -> bool:
        """Whether the agent's next bytes cannot be part of a body, or of another protocol."""
        follows_whole = self._before is None or self._before.patience() == IDLE_SECONDS
        return follows_whole and not self._is_upgraded and bool(_REQUEST.match(turn.request))


def _as_last_reply(data: bytes) -> bytes:
    head, blank_line, body = data.partition(b"\r\n\r\n")
    if not (blank_line and _REPLY.match(data)):
        return data
    return _CONNECTION.sub(b"", head) + b"\r\nconnection: close\r\n\r\n" + body
