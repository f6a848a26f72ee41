"""Bedrock's converse, and its invoke with the bodies of the common text and embedding models."""

import base64
import re
from contextlib import suppress

import msgspec

from attest.relay.meaning.apis import anthropic
from attest.relay.meaning.apis.endpoint import Endpoint, ModelCall, hosted_tool, with_tools
from attest.relay.meaning.bodies import Object, count, objects, with_keys, words
from attest.relay.meaning.prompts import prompt_bound
from attest.relay.meaning.usage import Usage, counts_in, total_of
from attest.relay.screening import Headers

_USUAL_CAP = 4096
_CONVERSE_KEYS = words(
    "messages system inferenceConfig toolConfig guardrailConfig additionalModelRequestFields "
    "additionalModelResponseFieldPaths requestMetadata performanceConfig serviceTier "
    "outputConfig projectIdentifier promptVariables"
)
_NOVA_KEYS = words("schemaVersion messages system inferenceConfig toolConfig")
_SAMPLING = "temperature topP top_p topK top_k stop stopSequences "
_INFERENCE = words(_SAMPLING + "reasoningConfig maxTokens max_new_tokens")
# These go to the model as they are, so any other could set a cap or a tool behind our back.
_MODEL_FIELDS = words(
    "top_k thinking reasoning_config reasoningConfig reasoning_effort anthropic_beta "
    "output_config inferenceConfig"
)
_PROMPT_KEYS = words(_SAMPLING + "prompt max_gen_len max_tokens")  # Llama, Mistral and DeepSeek
_EMBEDDING_KEYS = words(
    "inputText dimensions normalize embeddingTypes "  # Titan
    "texts input_type truncate embedding_types output_dimension"  # Cohere
)
_METRICS = "amazon-bedrock-invocationMetrics"


def _converse(body: Object, size: int, model: str) -> ModelCall:
    config = with_keys(body.get("inferenceConfig"), _INFERENCE, "inferenceConfig")
    what = "additionalModelRequestFields"
    extra = with_keys(body.get(what), _MODEL_FIELDS, what)
    with_keys(extra.get("inferenceConfig"), ["topK"], what)
    offered = with_keys(body.get("toolConfig"), ["tools", "toolChoice"], "toolConfig")
    tools = objects(offered, "tools")
    for kind in (kind for tool in tools for kind in tool):
        if kind not in ("toolSpec", "cachePoint"):
            raise hosted_tool(kind)
    prompt = with_tools(prompt_bound(size, [body.get("messages"), body.get("system")]), tools)
    if ":prompt/" in model:  # a stored prompt has its own text and its own cap
        return ModelCall((), None, None)
    cap_key = ("inferenceConfig", "maxTokens")
    # AWS drops a key that it does not know, so here `max_new_tokens` caps nothing.
    return ModelCall((), prompt, count(config, "maxTokens"), cap_key=cap_key, usual_cap=_USUAL_CAP)


def _nova(body: Object, size: int, model: str) -> ModelCall:
    """Other families take `messages` too, and may pay no heed to `inferenceConfig`."""
    prompt = _converse(with_keys(body, _NOVA_KEYS, "its body"), size, model).prompt
    cap = count(body.get("inferenceConfig") or {}, "maxTokens", "max_new_tokens")
    return ModelCall((), prompt, cap if "amazon.nova" in model else None)


def _invoke(body: Object, size: int, model: str) -> ModelCall:
    """Each family has a body of its own, and Bedrock refuses another family's."""
    if ":prompt/" in model:
        return ModelCall((), None, None)
    if "anthropic_version" in body:
        return anthropic.read_message(with_keys(body, anthropic.KEYS, "its body"), size, model)
    if "messages" in body:
        return _nova(body, size, model)
    if "prompt" in body:
        with_keys(body, _PROMPT_KEYS, "its body")
        cap = count(body, "max_gen_len", "max_tokens")
        return ModelCall((), prompt_bound(size, [body["prompt"]]), cap)
    texts = with_keys(body, _EMBEDDING_KEYS, "its body").get("texts")
    prompts = len(texts) if isinstance(texts, list) else 1
    bound = prompt_bound(size, [texts, body.get("inputText")])
    return ModelCall((), bound, 0 if "embed" in model else None, prompts=prompts or 1)


def _counting(_body: Object, _size: int, _model: str) -> ModelCall:
    return ModelCall((), 0)


def _converse_usage(event: Object, usage: Usage) -> None:
    counts = counts_in(event.get("usage"))
    if counts.keys() >= {"inputTokens", "outputTokens"}:
        cached = total_of(counts, "cacheReadInputTokens", "cacheWriteInputTokens")
        total = total_of(counts, "totalTokens")
        usage.note(counts["inputTokens"] + cached, counts["outputTokens"], total)
        usage.is_final = True


def _invoke_usage(event: Object, usage: Usage) -> None:
    """A stream wraps each of the model's own events, and adds its counts to the last."""
    match event:
        case {"bytes": str(wrapped)}:
            with suppress(ValueError, RecursionError):
                event = msgspec.json.decode(base64.b64decode(wrapped), type=dict)
    anthropic.read_usage(event, usage)  # whose cache counts Bedrock does not always repeat
    counts = counts_in(event.get(_METRICS))
    if counts.keys() >= {"inputTokenCount", "outputTokenCount"}:
        cached = total_of(counts, "cacheReadInputTokenCount", "cacheWriteInputTokenCount")
        usage.note(counts["inputTokenCount"] + cached, counts["outputTokenCount"])
        usage.is_final = True


def read_header_usage(headers: Headers, usage: Usage) -> None:
    """A reply to `invoke` that is not streamed has its counts in headers."""
    counts = {
        found[1]: int(value)
        for name, value in headers
        if (found := re.fullmatch("x-amzn-bedrock-(.+)-token-count", name.lower()))
        and re.fullmatch("[0-9]{1,12}", value)
    }
    tokens_in = total_of(counts, "input", "cache-read-input", "cache-write-input")
    usage.note(tokens_in, total_of(counts, "output"))


def _path(actions: str) -> re.Pattern[str]:
    return re.compile(f"^/model/(?P<model>[^/]+)/({actions})$")


ENDPOINTS = (
    Endpoint(_path("converse|converse-stream"), _CONVERSE_KEYS, _converse, _converse_usage),
    Endpoint(
        _path("invoke|invoke-with-response-stream"),
        anthropic.KEYS | _NOVA_KEYS | _PROMPT_KEYS | _EMBEDDING_KEYS,
        _invoke,
        _invoke_usage,
    ),
    Endpoint(_path("count-tokens"), words("input"), _counting, _converse_usage),
)
