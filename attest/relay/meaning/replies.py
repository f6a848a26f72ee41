"""Finds the usage in a reply as it passes, keeping at most MAX_KEPT bytes of it.

A reply that we cannot read is passed on all the same. It is then charged its call's reserve.
"""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

import msgspec

from attest.errors import Refused
from attest.relay.meaning.apis.bedrock import read_header_usage
from attest.relay.meaning.apis.endpoint import ReadUsage
from attest.relay.meaning.bodies import Object
from attest.relay.meaning.usage import Usage
from attest.relay.screening import Headers

MAX_KEPT = 128 * 1024
# With these a provider turns a call away before any model has seen it.
_TURNED_AWAY = (401, 403, 404, 413, 429, 503, 529)
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_USAGE_KEY = re.compile(rb'[,{]\s*+(?="usage(?:Metadata)?"\s*:\s*\{)')
# In a string its quotes would be escaped, so no text that the model writes can match.
_REACHED_CAP = re.compile(
    rb'"(?:finish_reason"\s*:\s*"length|finishReason"\s*:\s*"MAX_TOKENS'
    rb'|stopReason"\s*:\s*"max_tokens|reason"\s*:\s*"max_output_tokens)"'
)
_OVERLAP = 128  # bytes; more than any provider's spelling of that
_PRELUDE = struct.Struct(">III")  # of an AWS event: its length, its headers' length, a checksum
_CHECKSUM_BYTES = 4


class Tokens(NamedTuple):
    """What one call is charged."""

    input: int = 0
    output: int = 0
    unreported: int = 0  # the reserve of a call whose reply was cut, or reported no usage


class CapWatch:
    """Keeps an answer that ended at the relay's own cap from passing for a whole one."""

    def __init__(self, cap: int) -> None:
        self._cap, self._tail = cap, b""

    def feed(self, data: bytes) -> None:
        """Raises Refused before the agent has the reason for the answer's end."""
        if _REACHED_CAP.search(data := self._tail + data):
            raise Refused(
                "answer-cut-short",
                f"The budget could not pay for an answer of any length, so the relay capped this "
                f"one at {self._cap:,} tokens, and it reached that cap.",
                "Give the call a cap of its own, or have the owner raise `max_tokens`.",
            )
        self._tail = data[-_OVERLAP:]


class Meter:
    """Follows one reply. With `hides_usage`, it drops the chunk that only the relay asked for."""

    def __init__(self, read_usage: ReadUsage, *, hides_usage: bool = False) -> None:
        self._read_usage, self.hides_usage = read_usage, hides_usage
        self._usage, self._status = Usage(), 0
        self._events = 0  # of a stream
        self._read = self._read_json
        self._kept = bytearray()
        self._truncated = False  # whether `_kept` has lost its start
        self._passed = 0  # bytes of `_kept` that the agent already has
        self._skipping = 0  # bytes that are still to come of an AWS event which is too large

    def start(self, status: int, headers: Headers) -> None:
        self._status = status
        types = "".join(value.lower() for name, value in headers if name.lower() == "content-type")
        if types.startswith("text/event-stream"):
            self._read = self._read_server_sent
        elif types.startswith("application/vnd.amazon.eventstream"):
            self._read = self._read_aws_events
        else:
            read_header_usage(headers, self._usage)

    def feed(self, data: bytes, *, last: bool) -> bytes:
        """Returns what the agent gets."""
        data = self._read(data, last)
        if last:
            self._usage.is_final |= self._usage.is_final_at_end
            self._kept.clear()
        return data

    def charge(self, reserve: int) -> Tokens:
        """For a call that was sent, once it has ended."""
        usage = self._usage
        if usage.input and usage.is_final:  # no real call has an empty prompt
            return Tokens(usage.input, usage.output)
        if self._status in _TURNED_AWAY:
            return Tokens()
        # A server may ignore the call's cap. Nearly every event that it sent then bore a token.
        return Tokens(unreported=max(reserve, usage.input + usage.output, self._events))

    def _read_json(self, data: bytes, last: bool) -> bytes:
        self._kept += data
        if not last:
            self._trim()
        elif events := self._decode(bytes(self._kept)):
            for event in events:
                self._read_usage(event, self._usage)
            self._usage.is_final = not any(event.get("error") for event in events)
        elif self._usage.input:  # from the headers
            self._usage.is_final = True
        return data

    def _read_server_sent(self, data: bytes, last: bool) -> bytes:
        kept, passing, start = self._kept, bytearray(), 0
        searched = max(0, len(kept) - 3)
        kept += data
        for end in [found.end() for found in _EVENT_END.finditer(kept, searched)]:
            is_usage = self._read_event(bytes(kept[start:end]))
            if not (is_usage and self.hides_usage and not self._passed):
                passing += kept[start + self._passed : end]
            start, self._passed, self._truncated = end, 0, False
        del kept[:start]
        if last:
            self._read_event(bytes(kept))
        if last or self._passed or not self.hides_usage or len(kept) > MAX_KEPT:
            passing += kept[self._passed :]
            self._trim()
            self._passed = len(kept)
        return bytes(passing)

    def _read_event(self, event: bytes) -> bool:
        """Returns whether the event holds a usage and no choice."""
        self._events += 1
        if not self._truncated:
            event = b"\n".join(line[5:] for line in event.splitlines() if line[:5] == b"data:")
        if event.strip() == b"[DONE]":
            self._usage.is_final = True
        for each in self._decode(event)[:1]:
            self._read_usage(each, self._usage)
            return bool(each.get("usage")) and not each.get("choices")
        return False

    def _read_aws_events(self, data: bytes, last: bool) -> bytes:
        kept = self._kept
        kept += data[self._skipping :]
        self._skipping = max(0, self._skipping - len(data))
        while len(kept) >= _PRELUDE.size:
            length, headers_length, _ = _PRELUDE.unpack_from(kept)
            length = max(length, _PRELUDE.size)  # so that even a broken stream moves on
            if length > MAX_KEPT:
                self._skipping = max(0, length - len(kept))
            elif length <= len(kept):
                payload = kept[_PRELUDE.size + headers_length : length - _CHECKSUM_BYTES]
                for event in self._decode(bytes(payload)):
                    self._read_usage(event, self._usage)
            else:
                break
            del kept[:length]
            self._events += 1
        return data

    def _trim(self) -> None:
        if len(self._kept) > MAX_KEPT:
            del self._kept[:-MAX_KEPT]
            self._truncated = True

    def _decode(self, text: bytes) -> list[Object]:
        """The object in `text`, or those of an array, as in Gemini's streams without `alt=sse`.

        Of a long document we have only the end, where providers put the usage. We reopen it at
        that key. It then parses only if the key is at the depth where a provider writes it, so a
        `usage` that the model wrote into a tool's arguments is never mistaken for it.
        """
        readings = [text]
        if self._truncated:
            starts = [found.end() for found in _USAGE_KEY.finditer(text)][-1:]
            is_event = self._read == self._read_server_sent
            openings = (b"{", b'{"response":{' if is_event else b"[{")
            readings = [opening + text[start:] for start in starts for opening in openings]
        for reading in readings:
            with suppress(ValueError, RecursionError):
                found: Object | list[Object] = _DECODER.decode(reading)
                return found if isinstance(found, list) else [found]
        return []


_DECODER = msgspec.json.Decoder(Object | list[Object])
