"""What the relay makes of a request: its model, its reserve and its tool, or a refusal."""

import json
import random

import pytest

from attest.errors import Refused
from attest.relay.meaning import approving
from attest.relay.meaning.bodies import MAX_VALUES, edited
from attest.relay.meaning.prompts import IMAGE_TOKENS, TEMPLATE_TOKENS, TOOL_TOKENS
from attest.relay.meaning.purchase import MAX_OUTPUT, read_purchase
from attest.relay.meaning.terms import Terms, terms_of
from tests.attest.broker.harness import refused
from tests.attest.relay.meaning.support import (
    AS_JSON,
    ASK,
    CHAT,
    METERED,
    SAID,
    bought,
    encoded,
    screened,
)
from tests.attest.relay.support import rule

WINDOW = METERED.context_window
GEMINI = "/v1beta/models/small:generateContent"
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hi."}]}]}
CONVERSE = "/model/small/converse"
TURNS = {"messages": [{"role": "user", "content": [{"text": "Hi."}]}]}
CLAUDE = {"anthropic_version": "bedrock-2023-05-31", "messages": SAID, "max_tokens": 100}
RESPOND = {"model": "small", "input": "Hi.", "max_output_tokens": 100}
CAPPED = [
    (CHAT, ASK),
    ("/openai/deployments/small/chat/completions?api-version=1", ASK),
    ("/v1/responses", RESPOND),
    ("/v1/messages?beta=true", ASK),
    ("/v1/projects/p/locations/l/publishers/anthropic/models/small:streamRawPredict", CLAUDE),
    (GEMINI, CONTENTS | {"generationConfig": {"maxOutputTokens": 100}}),
    (GEMINI, CONTENTS | {"generation_config": {"max_output_tokens": 50, "candidate_count": 2}}),
    (CHAT, ASK | {"max_tokens": 1, "max_completion_tokens": 25, "n": 4}),
    (CONVERSE, TURNS | {"inferenceConfig": {"maxTokens": 100}}),
    ("/model/small/invoke", CLAUDE),
    ("/model/small/invoke-with-response-stream", {"prompt": "Hi.", "max_gen_len": 100}),
]
MCP = Terms(tools=frozenset(["search"]))
SEARCH = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}


def saying(*parts):
    return ASK | {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(("target", "body"), CAPPED)
def test_a_call_reserves_its_bytes_and_every_choices_cap_and_needs_a_listed_model(target, body):
    purchase = bought(target, body)
    assert purchase.models == ("small",)
    assert purchase.reserve == len(encoded(body)) + TEMPLATE_TOKENS + 100
    with refused("model-not-allowed", "large", "`models`"):
        bought(target.replace("small", "large"), encoded(body).replace(b"small", b"large"))


def test_every_name_that_a_server_might_go_by_must_be_listed():
    embed = {"requests": [{"model": "models/large", "content": {"parts": [{"text": "a"}]}}]}
    for target, body in [
        ("/openai/Deployments/large/chat/completions", ASK),
        ("/openai/deployments/small/chat/completions", ASK | {"model": "large"}),
        (GEMINI, CONTENTS | {"model": "models/large"}),
        ("/v1beta/models/small:batchEmbedContents", embed),
        ("/v1/messages/count_tokens", ASK | {"model": "large"}),
    ]:
        with refused("model-not-allowed", "large"):
            bought(target, body)
    arn = "arn:aws:bedrock:eu-central-1:1:inference-profile/eu.small-v1:0"
    path = f"/model/{arn.replace(':', '%3A').replace('/', '%2F')}/converse"
    assert bought(path, TURNS, METERED._replace(models=frozenset([arn]))).model == arn


def test_input_that_its_bytes_do_not_bound_reserves_the_context_window():
    pdf = "data:application/pdf;base64,AAAA"
    config = {"generationConfig": {"maxOutputTokens": 100}}
    for target, body in [
        (CHAT, saying({"type": "image_url", "image_url": {"url": "https://a.test/b.png"}})),
        (CHAT, saying({"type": "image_url", "image_url": {"url": pdf}})),
        (CHAT, saying({"type": "file", "file": {"file_id": "f"}})),
        (CHAT, saying({"type": "text", "text": "a", "file_id": "f"})),
        (CHAT, ASK | {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}),
        ("/v1/responses", RESPOND | {"previous_response_id": "r"}),
        ("/v1/responses", RESPOND | {"input": [{"id": "m"}]}),
        ("/v1/responses", RESPOND | {"input": [{"type": "reasoning", "id": "r", "summary": []}]}),
        ("/v1/responses", RESPOND | {"input": [{"type": "input_image", "file_id": "f"}]}),
        ("/v1/messages", saying({"type": "image", "source": {"type": "url", "url": "u"}})),
        ("/v1/messages", saying({"type": "tool_result", "content": [{"type": "document"}]})),
        (GEMINI, {"contents": [{"parts": [{"fileData": {"fileUri": "u"}}]}]} | config),
        (GEMINI, CONTENTS | {"cachedContent": "c"} | config),
        (
            CONVERSE,
            {"messages": [{"content": [{"video": {}}]}], "inferenceConfig": {"maxTokens": 100}},
        ),
    ]:
        assert bought(target, body).reserve == WINDOW + 100, body
        assert bought(target, body, METERED._replace(context_window=8000)).reserve == 8100


def test_an_image_in_the_body_has_an_allowance_in_place_of_its_bytes():
    data = "A" * 200_000
    for part in [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"inlineData": {"mimeType": "image/png", "data": data}},
        {"image": {"format": "png", "source": {"bytes": data}}},
    ]:
        assert IMAGE_TOKENS < bought(CHAT, saying(part)).reserve < IMAGE_TOKENS + 500


def test_a_turn_with_tools_is_bounded_by_its_bytes_whatever_their_arguments_hold():
    used = {"type": "tool_use", "id": "t", "name": "get", "input": {"file_id": 1, "type": "url"}}
    body = saying(used) | {"tools": [{"name": "get"}, {"type": "bash_20250124", "name": "bash"}]}
    overhead = TEMPLATE_TOKENS + 2 * TOOL_TOKENS
    assert bought("/v1/messages", body).reserve == len(encoded(body)) + overhead + 100


def test_a_call_with_no_cap_gets_one_only_if_the_budget_could_not_pay_otherwise():
    body = CONTENTS | {"generation_config": {"candidateCount": 2}}
    prompt = len(encoded(body)) + TEMPLATE_TOKENS
    assert bought(GEMINI, body).fit_within(prompt + 2 * MAX_OUTPUT) == {}
    for left, cap in [(100_000, 8192), (prompt + 1001, 500)]:
        purchase = bought(GEMINI, body)
        sent = json.loads(edited(encoded(body), purchase.fit_within(left)))
        assert sent["generation_config"] == {"candidateCount": 2, "maxOutputTokens": cap}
        assert purchase.reserve == prompt + 2 * cap


def test_an_edit_keeps_the_rest_of_a_body():
    kept = rb'{"a":"\u00e9 \\ud800","b":[1.10, 0.12345678901234567890123],'
    assert edited(kept + b'"c":null}', {("c", "d"): 1}) == kept + b'"c":{"d":1}}'
    with refused("ambiguous-request", "not plain JSON"):
        edited(rb'{"a": "\ud800"}', {("c",): 1})


def test_a_cap_is_set_and_believed_only_where_the_server_reads_it():
    def cap_key(host, model):
        request = screened(CHAT)._replace(host=host)
        purchase = read_purchase(METERED, request, encoded({"model": model, "stream": True}))
        assert bool(purchase.asked.edits) == ("mistral" not in host)
        [(key,)] = purchase.fit_within(1000)
        return key

    for host, model in ("a.openai.azure.com", "mine"), ("gateway.test", "gpt-5"):
        assert cap_key(host, model) == "max_completion_tokens"
    for host, model in ("api.mistral.ai", "large"), ("llm.test", "gpt-oss"):
        assert cap_key(host, model) == "max_tokens"
    body, any_model = TURNS | {"inferenceConfig": {"max_new_tokens": 1}}, Terms(metered=True)
    for target in (CONVERSE, "/model/qwen.qwen3/invoke"):
        assert bought(target, body, any_model).reserve > MAX_OUTPUT
    assert bought("/model/eu.amazon.nova-pro/invoke", body, any_model).reserve < 1000


def test_the_usual_calls_of_frameworks_and_compatible_servers_are_bounded_by_their_bytes():
    echoed = {
        "role": "assistant",
        "images": [],
        "annotations": [{"type": "url_citation", "url_citation": {"url": "u"}}],
        "provider_specific_fields": {"refusal": None},
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "a"}],
        "extra_content": {"google": {"thought_signature": "a"}},
    }
    called = {"type": "function_call", "call_id": "c", "name": "f", "namespace": "crm"}
    group = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "f"}]}
    for target, body in [
        (CHAT, ASK | {"messages": [echoed]}),
        (CHAT, ASK | {"usage": {"include": True}, "reasoning": {"effort": "low"}}),
        (CHAT, ASK | {"chat_template_kwargs": {"enable_thinking": False}, "random_seed": 1}),
        ("/v1/messages", saying({"type": "redacted_thinking", "data": "a"})),
        ("/v1/responses", RESPOND | {"input": [called], "tools": [group]}),
    ]:
        assert bought(target, body).reserve < 3000, body
    text = {"image_url": "data:image/" + "word " * 20_000}  # which a server renders as text
    turn = {"role": "assistant", "tool_calls": [{"function": {"arguments": text}}]}
    assert bought(CHAT, ASK | {"messages": [turn]}).reserve > 100_000


def test_no_tool_or_model_comes_in_through_the_input():
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "large"}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": advisor}}
    image = {"type": "image", "source": {"type": "url", "url": "u"}}
    stored = RESPOND | {"previous_response_id": "r"}
    for target, body, why in [
        ("/v1/messages", saying(image, added, image), "tool_addition"),
        ("/v1/messages", ASK | {"system": [added]}, "tool_addition"),
        ("/model/small/invoke", CLAUDE | {"messages": [{"content": [added]}]}, "tool_addition"),
        ("/v1/responses", stored | {"input": [{"type": "compaction_trigger"}]}, "compaction"),
        ("/v1/responses", stored | {"input": [{"tools": [{"type": "mcp"}]}]}, "within the input"),
        (CHAT, ASK | {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "'mcp'"),
        (CHAT, ASK | {"chat_template_kwargs": {"chat_template": "a"}}, "'chat_template'"),
        (CHAT, {"messages": SAID, "moderation": {"model": "small"}}, "no `model`"),
    ]:
        with refused("unmetered-call", why):
            bought(target, body)
    for hidden in ({"Content": [added]}, {"type": "text", "TYPE": "tool_addition"}):
        with refused("ambiguous-request", "spells"):
            bought("/v1/messages", ASK | {"messages": [hidden]})
    with refused("model-not-allowed", "large"):
        bought(CHAT, ASK | {"moderation": {"model": "large"}})


AMBIGUOUS = [
    (b'{"model": "small", "model": "large"}', "repeats a key"),
    (b'{"model": "small", "mod\\u0065l": "large"}', "repeats a key"),
    (b'{"model": "small", "messages": [{"content": "a", "content": "b"}]}', "repeats a key"),
    (ASK | {"Model": "large"}, "another key's spelling"),
    (ASK | {"maxTokens": 9999}, "another key's spelling"),
    (ASK | {"max_to\u212aens": 9999}, "another key's spelling"),
    (ASK | {"model\0x": "large"}, "another key's spelling"),
    (ASK | {"stream_options": {"Include_Usage": False}}, "another key's spelling"),
    (ASK | {"tools": [{"type": "function", "TYPE": "web_search"}]}, "spells `type`"),
    ([ASK, ASK], "a batch"),
    (encoded(ASK) + b"\n" + encoded(ASK), "not plain JSON"),
    (b"\xef\xbb\xbf" + encoded(ASK), "not plain JSON"),
    (json.dumps(ASK).encode("utf-16-le"), "not plain JSON"),
    (b'{"model": "small" /* c */}', "not plain JSON"),
    (b'{"model": "small", "temperature": NaN}', "not plain JSON"),
    (b'{"model": "small", "temperature": 1e999}', "not plain JSON"),
    (b"", "not plain JSON"),
    *((ASK | {"max_tokens": n}, "`max_tokens`") for n in (0, -1, "9", 9.0, True, 1 << 64)),
    (ASK | {"n": "8"}, "`n`"),
    (ASK | {"stream": "true"}, "`stream`"),
    *((ASK | {"model": name}, "name its model") for name in (None, ["small"], "small ", "a,b")),
]


def test_a_body_that_could_be_read_in_two_ways_is_refused():
    for body, why in AMBIGUOUS:
        with refused("ambiguous-request", why):
            bought(CHAT, body)
    with refused("ambiguous-request", "both"):
        bought(GEMINI, CONTENTS | {"generationConfig": {}, "generation_config": {}})
    with refused("ambiguous-request", "has an escape"):
        bought("/v1/models/large:generateContent%3F/models/small:generateContent", CONTENTS)
    with refused("ambiguous-request", "query has 'model'"):
        bought(f"{CHAT}?api-version=1&m%6fdel=large", ASK)
    for header, why in [
        (("Content-Encoding", "gzip"), "compressed"),
        (("Content_Encoding", "br"), "compressed"),
        (("Content-Type", "application/x-www-form-urlencoded"), "Content-Type"),
        (("Content-Type", "application/json; charset=utf-7"), "Content-Type"),
        (("azureml-model-deployment", "large"), "may override"),
        (("X-Goog-FieldMask", "candidates"), "may override"),
    ]:
        with refused("ambiguous-request", why):
            bought(CHAT, ASK, headers=[header])


def test_what_cannot_be_metered_is_refused():
    for target, body, why in [
        ("/v1/batches", {}, "POST /v1/batches"),
        ("/v1/messages/batches", {}, "POST /v1/messages/batches"),
        ("/v1beta/models/small:batchGenerateContent", {}, "batchGenerateContent"),
        ("/v1/models/small:predict", {"instances": []}, "no text embedding"),
        ("/async-invoke", {}, "/async-invoke"),
        ("/v1/vector_stores/v/files", {}, "vector_stores"),
        (f"{CHAT}/", ASK, "completions/"),
        (CHAT, ASK | {"models": ["large"]}, "'models'"),
        (CHAT, ASK | {"web_search_options": {}}, "web_search_options"),
        ("/v1/responses", RESPOND | {"background": True}, "background"),
        ("/v1/responses", RESPOND | {"tools": [{"type": "mcp"}]}, "'mcp'"),
        ("/v1/messages", ASK | {"tools": [{"type": "web_search_20250305"}]}, "web_search"),
        ("/v1/messages", ASK | {"fallbacks": [{"model": "large"}]}, "fallbacks"),
        ("/v1/messages", ASK | {"context_management": {"edits": [{"type": "compact"}]}}, "again"),
        (GEMINI, CONTENTS | {"tools": [{"googleSearch": {}}]}, "googleSearch"),
        (CONVERSE, TURNS | {"additionalModelRequestFields": {"max_tokens": 9}}, "max_tokens"),
        (CONVERSE, TURNS | {"toolConfig": {"tools": [{"systemTool": {}}]}}, "systemTool"),
        ("/model/small/invoke", CLAUDE | {"max_gen_len": 1}, "max_gen_len"),
    ]:
        with refused("unmetered-call", why):
            bought(target, body)
    for terms in (METERED, MCP):
        with refused("unmetered-call", "WebSocket"):
            bought("/v1/models", b"", terms, method="GET", websocket=True)
    for method, target in [("GET", "/v1/models"), ("POST", "/v1/files"), ("DELETE", "/v1/files/f")]:
        assert bought(target, b"anything", method=method).reserve == 0


def test_a_body_has_a_limit_on_its_values_and_its_depth_but_not_on_its_commas():
    with refused("body-too-large", "250,000 values"):
        bought(CHAT, b'{"messages": [' + b'"",' * MAX_VALUES + b"0]}")
    with refused("body-too-large", "250,000 values"):
        bought(CHAT, b'{"messages": ["\\\\", ' + b"0," * MAX_VALUES + b'""]}')
    with refused("body-too-large", "nested"):
        bought(CHAT, b'{"messages": ' + b"[" * 100_000)
    assert bought(CHAT, saying({"type": "text", "text": '\\",[{' * MAX_VALUES})).model == "small"


def test_any_change_to_a_body_is_read_or_refused():
    chance = random.Random(1)
    values = [None, 0, -1, True, "", "small", [], {}, [[]], [{}], [None], {"type": []}, {"a": {}}]
    keys = ["tools", "type", "stream_options", "inferenceConfig", "source", "image", "image_url"]

    def changed(value):
        if isinstance(value, dict) and chance.random() < 0.9:
            key = chance.choice([*value, *value, chance.choice(keys)])
            return value | {key: changed(value.get(key))}
        if isinstance(value, list) and value and chance.random() < 0.9:
            return [changed(value[0])]
        return chance.choice(values)

    outcomes = set()
    for _ in range(3000):
        target, body, terms = chance.choice([*((*c, METERED) for c in CAPPED), ("/m", SEARCH, MCP)])
        body = changed(changed(body))
        try:
            purchase = bought(target, body, terms)
            assert purchase.model == "small" or purchase.tool == "search", body
            edited(encoded(body), purchase.fit_within(1000))
            outcomes.add("read")
        except Refused as refusal:
            outcomes.add(refusal.code)
    assert outcomes >= {"read", "ambiguous-request", "unmetered-call"}


def test_an_mcp_server_is_asked_only_for_listed_tools():
    assert bought("/mcp", SEARCH, MCP, headers=[("Mcp-Name", "search")]).tool == "search"
    for harmless in [{"method": "initialize"}, {"method": "tools/list"}, {"result": {}}]:
        assert bought("/mcp", {"jsonrpc": "2.0", "id": 1, **harmless}, MCP).tool is None
    assert bought("/mcp", b"", MCP, method="DELETE").tool is None
    for change in [
        {"params": {"name": "pay"}},
        {"params": {"name": "Search"}},
        {"method": "Tools/Call"},
        {"method": "resources/read"},
        {"method": "notifications/../tools/call"},
        {"method": ""},
    ]:
        with refused("tool-not-allowed"):
            bought("/mcp", SEARCH | change, MCP)
    for body, headers in [
        ([SEARCH], []),
        (SEARCH | {"Method": "tools/call", "method": "ping"}, []),
        (SEARCH | {"params": {"name": "search", "Name": "pay"}}, []),
        (SEARCH | {"params": ["pay"]}, []),
        (SEARCH | {"method": None, "result": 1}, []),
        (SEARCH, [("Mcp-Name", "pay")]),
        (SEARCH | {"method": "ping"}, [("Mcp-Method", "tools/call")]),
        ({"tool": "pay"}, []),
    ]:
        with refused("ambiguous-request"):
            bought("/mcp", body, MCP, headers=headers)


def test_approve_matches_every_spelling_of_its_path():
    terms = Terms(approve=frozenset(["POST /v1/pay", "GET /key/7", "DELETE /user/**", "* /a/x*"]))

    def waits(call, body=b"", headers=AS_JSON):
        method, path = call.split()
        return bought(path, body, terms, method=method, headers=headers).needs_approval

    for path in ["Pay", "pay/", "PAY.json", "pay.", "pay%20", "pay%3Ba", "pay%3Fa", "pay%2F"]:
        assert waits(f"POST /v1/{path}"), path
    for call in ["POST /v1%2Fpay", "POST /v1%255Cpay", "POST /v1/%EF%BD%90ay", "HEAD /key/007"]:
        assert waits(call), call
    for call in ["DELETE /user", "DELETE /u%C5%BFer/1/2", "PUT /A/x"]:
        assert waits(call), call
    for body in [b"a=1&_method=DELETE", b"%5Fmeth%6Fd=DELETE", b'{"\\u005fmethod": "DELETE"}']:
        assert waits("POST /user/1", body), body
    assert waits("POST /user/1", b"a" * 65530 + b"&%5fmethod=DELETE")
    assert not waits("POST /user/1", b"payment_method=card")
    for charset, held in ("utf-16", True), ('"UTF-8"', False):
        typed = [("Content-Type", f"application/json; charset={charset}")]
        assert waits("POST /user/1", '{"_method": "DELETE"}'.encode("utf-16"), typed) == held
    with refused("ambiguous-request", "compressed"):
        waits("POST /user/1", b"\x1f\x8b", [("Content-Encoding", "gzip")])
    for call in ["GET /v1/pay", "POST /v1/payments", "POST /v1/pay/1", "GET /key/70", "PUT /a/y"]:
        assert not waits(call), call
    by_tool = Terms(approve=frozenset(["tool send_mail"]))
    assert bought("/mcp", SEARCH | {"params": {"name": "Send-Mail"}}, by_tool).needs_approval
    assert not bought("/mcp", SEARCH, by_tool).needs_approval


def test_the_owner_sees_all_of_a_request_and_no_two_look_alike():
    request = screened("/pay?to=1", headers=[("X-Note", "a")])
    assert approving.as_text(request, "5 €\\n\nb".encode()) == (
        "POST https://api.model.test/pay?to=1\nX-Note: a\n\n5 €\\n\nb"
    )
    bodies = [b"\x1b", b"\\x1b", b"\x1b\\x1b", b"\x1b\x1b", b"\x85", "\x85".encode(), b"\r", b"\\r"]
    texts = {approving.as_text(request, body) for body in [*bodies, "\u202e".encode()]}
    assert len(texts) == len(bodies) + 1
    assert all(text.replace("\n", "").isprintable() for text in texts)
    lines = [("Content-Type", "application/x-ndjson")]
    for headers in (AS_JSON, [], lines):
        with refused("ambiguous-request", "repeats a key"):
            approving.as_text(screened("/pay", headers=headers), b' {"sum": 1, "sum": 9999}')
    assert approving.as_text(screened("/bulk", headers=lines), b"{}\n{}").endswith("{}\n{}")
    with refused("ambiguous-request", "compressed"):
        approving.as_text(screened("/pay", headers=[("Content-Encoding", "gzip")]), b"")


def test_the_restrictions_of_all_rules_apply_together():
    terms = terms_of(
        [
            rule(),
            rule(models=("a", "b"), context_window=10, approve=("POST /a",), approve_within=5),
            rule(models=("b", "c"), context_window=20, tools=(), approve=("POST /b",)),
        ]
    )
    assert terms == Terms(True, {"b"}, 20, set(), {"POST /a", "POST /b"}, 5)


def test_a_budget_of_tokens_opens_no_model_to_a_rule_on_tools_nor_the_reverse():
    by_tools, by_tokens = rule(tools=("search",)), rule(max_tokens=1000)
    for terms in (terms_of([by_tools], job_counts_tokens=True), terms_of([by_tools, by_tokens])):
        with refused("model-not-allowed"):
            bought(CHAT, ASK, terms)
    with refused("tool-not-allowed"):
        bought("/mcp", SEARCH, terms_of([by_tools, by_tokens]))
    gateway = terms_of([rule(tools=("search",), max_tokens=1000)])
    assert (bought(CHAT, ASK, gateway).model, bought("/mcp", SEARCH, gateway).tool) == (
        "small",
        "search",
    )
