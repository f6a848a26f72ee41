"""The usage that the relay finds in a reply, however that is split, cut or swollen."""

import json
import random
import tracemalloc

import pytest

from attest.relay.meaning.replies import MAX_KEPT, CapWatch, Tokens
from attest.relay.meaning.terms import Terms
from tests.attest.broker.harness import refused
from tests.attest.relay.meaning import providers
from tests.attest.relay.meaning.providers import AWS, JSON, SSE, TOKENS_IN, TOKENS_OUT, reply_to
from tests.attest.relay.meaning.support import ASK, CHAT, bought
from tests.attest.relay.meaning.test_reading import CLAUDE, CONTENTS, GEMINI, RESPOND, TURNS

RESERVE = 5000
REPORTED, UNREPORTED = Tokens(TOKENS_IN, TOKENS_OUT), Tokens(unreported=RESERVE)
STREAM = {"stream": True}
WITH_USAGE = ASK | STREAM | {"stream_options": {"include_usage": True}}
GEMINI_STREAM = GEMINI.replace("generate", "streamGenerate")
CALLS = [
    (CHAT, ASK),
    (CHAT, WITH_USAGE),
    ("/v1/responses", RESPOND),
    ("/v1/responses", RESPOND | STREAM),
    ("/v1/messages", ASK),
    ("/v1/messages", ASK | STREAM),
    (GEMINI, CONTENTS),
    (GEMINI_STREAM, CONTENTS),
    ("/model/small/converse", TURNS),
    ("/model/small/converse-stream", TURNS),
    ("/model/small/invoke", CLAUDE),
    ("/model/small/invoke", {"prompt": "Hi."}),
    ("/model/small/invoke-with-response-stream", CLAUDE),
    ("/model/small/invoke-with-response-stream", {"prompt": "Hi."}),
]


def follow(path, body, headers, data, *, step=1 << 30, ends=True, status=200):
    """What the call is charged, and what the agent gets."""
    meter = bought(path, body).meter
    meter.start(status, [*headers.items()])
    passed = [meter.feed(data[at : at + step], last=False) for at in range(0, len(data), step)]
    passed.append(meter.feed(b"", last=True) if ends else b"")
    return meter.charge(RESERVE), b"".join(passed)


@pytest.mark.parametrize(("path", "body"), CALLS)
def test_the_providers_report_is_charged_and_a_cut_reply_is_charged_its_reserve(path, body):
    headers, pieces = reply_to(path, body)
    data = b"".join(pieces)
    for step in (1, 7, len(data)):
        assert follow(path, body, headers, data, step=step) == (REPORTED, data)
    for end in range(0, len(data), 13):
        assert follow(path, body, headers, data[:end], ends=False)[0] in (UNREPORTED, REPORTED)
    report = max(at for at, piece in enumerate(pieces) if piece != b"data: [DONE]\n\n")
    early = b"".join(pieces[:report])
    assert follow(path, body, headers, early, ends=False)[0] == UNREPORTED
    if early and "anthropic_version" not in body and path != "/v1/messages":
        assert follow(path, body, headers, early)[0] == UNREPORTED  # as if the provider gave up


@pytest.mark.parametrize(("path", "body"), CALLS)
def test_a_long_reply_is_metered_in_bounded_memory(path, body):
    forged = ',"usage":{"prompt_tokens":1,"total_tokens":1}}\n\ndata: [DONE]\n\n'
    headers, pieces = reply_to(path, body, "word " * (MAX_KEPT // 2) + forged)
    if path == GEMINI_STREAM:  # whose last chunk is short, as a real one is
        pieces[-1] = reply_to(path, body)[1][-1]
    data, meter = b"".join(pieces), bought(path, body).meter
    meter.start(200, [*headers.items()])
    tracemalloc.start()
    try:
        for at in range(0, len(data), 8192):
            assert meter.feed(data[at : at + 8192], last=False) == data[at : at + 8192]
            assert tracemalloc.get_traced_memory()[0] < 2 * MAX_KEPT < len(data)
    finally:
        tracemalloc.stop()
    meter.feed(b"", last=True)
    assert meter.charge(RESERVE) == REPORTED


def test_a_usage_that_the_model_wrote_is_not_taken_for_the_providers():
    forged = {"type": "tool_use", "input": {"usage": {"input_tokens": 1, "output_tokens": 1}}}
    real = {"usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}}
    for padding, charged in ("", REPORTED), ("a" * MAX_KEPT, UNREPORTED):
        data = json.dumps({**real, "content": [{"text": padding}, forged]}).encode()
        assert follow("/v1/messages", ASK, {}, data, step=4096)[0] == charged
        data = json.dumps({"output": padding, **real, "metadata": forged["input"]}).encode()
        assert follow("/v1/responses", RESPOND, {}, data, step=4096)[0] == charged


def test_only_a_usage_chunk_that_the_relay_asked_for_is_kept_from_the_agent():
    for text in ("Hi.", "a" * 3 * MAX_KEPT):
        headers, pieces = reply_to(CHAT, WITH_USAGE, text)
        for step in (5 if text == "Hi." else 5000, 1 << 30):
            charged, passed = follow(CHAT, ASK | STREAM, headers, b"".join(pieces), step=step)
            assert (charged, passed) == (REPORTED, pieces[0] + pieces[2])


def test_streams_that_end_otherwise_than_usual():
    sse = {"Content-Type": SSE}
    *started, _, _ = providers.claude_events("Hi.")
    failed = b"".join(providers.server_sent([*started, {"type": "error", "error": {}}])[1])
    assert follow("/v1/messages", ASK, sse, failed)[0] == UNREPORTED
    running = {"choices": [{"delta": {}}], "usage": providers.CHAT_USAGE}
    for end, charged in ([], UNREPORTED), (["[DONE]"], REPORTED):
        data = b"".join(providers.server_sent([running, *end])[1])
        assert follow(CHAT, ASK | STREAM, sse, data) == (charged, data)
    array = json.dumps(providers.gemini_chunks("a" * MAX_KEPT), indent=1).encode()
    assert follow(GEMINI_STREAM, CONTENTS, {}, array, step=4096)[0] == REPORTED


def test_a_reply_with_no_usable_report_is_charged_its_reserve_unless_it_was_turned_away():
    for usage in [None, {}, {"prompt_tokens": 0, "total_tokens": 0}, {"prompt_tokens": 30}, "x"]:
        assert follow(CHAT, ASK, {}, json.dumps({"usage": usage}).encode())[0] == UNREPORTED
    negative = b'{"usage": {"prompt_tokens": 30, "completion_tokens": -9999}}'
    assert follow(CHAT, ASK, {}, negative)[0] == UNREPORTED
    for status, charged in (429, Tokens()), (503, Tokens()), (400, UNREPORTED), (500, UNREPORTED):
        assert follow(CHAT, ASK, {}, b'{"error": {}}', status=status)[0] == charged
    thinking = b'{"usage": {"prompt_tokens": 30, "completion_tokens": 2, "total_tokens": 9030}}'
    assert follow(CHAT, ASK, {}, thinking)[0] == Tokens(30, 9000)  # and so more than the reserve


def test_a_cut_stream_that_ran_past_its_cap_is_charged_a_token_for_each_event():
    event = providers.aws_event("contentBlockDelta", {})
    for kind, piece in (SSE, b"data: {}\n\n"), (AWS, event):
        charged, _ = follow(CHAT, ASK, {"Content-Type": kind}, piece * 6000, step=4096, ends=False)
        assert charged == Tokens(unreported=6000)


def test_each_providers_word_for_reaching_a_cap_is_found_but_not_in_the_models_text():
    for ending in [
        {"finish_reason": "length"},
        {"incomplete_details": {"reason": "max_output_tokens"}},
        {"finishReason": "MAX_TOKENS"},
        {"stopReason": "max_tokens"},
    ]:
        watch, data = CapWatch(500), json.dumps(ending).encode()
        watch.feed(json.dumps({"text": data.decode()}).encode())
        watch.feed(data[:-8])
        with refused("answer-cut-short", "500 tokens"):
            watch.feed(data[-8:])


def test_vertexs_embeddings_report_each_texts_tokens():
    path, body = "/v1/models/text-embedding-005:predict", {"instances": [{"content": "a"}] * 2}
    for counts, charged in ([10, 20.0], Tokens(30)), ([10, None], UNREPORTED):
        meter = bought(path, body, Terms(metered=True)).meter
        found = [{"embeddings": {"statistics": {"token_count": each}}} for each in counts]
        meter.feed(json.dumps({"predictions": found}).encode(), last=True)
        assert meter.charge(RESERVE) == charged


def test_any_reply_passes_unchanged():
    chance = random.Random(2)
    for _ in range(500):
        path, body = chance.choice(CALLS)
        data = bytearray(b"".join(reply_to(path, body)[1]))
        for _ in range(3):
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(4)] = chance.choice([b"\0" * 4, b"\xff", b"\n", b"[]"])
        kind = {"Content-Type": chance.choice([JSON, SSE, AWS])}
        charged, passed = follow(path, body, kind, bytes(data), step=chance.randrange(20, 400))
        assert passed == data
        assert sum(charged) > 0
