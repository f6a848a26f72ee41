"""Anthropic's messages, as Vertex, Foundry and Bedrock also serve them."""

import re

from attest.relay.meaning.apis.endpoint import (
    Endpoint,
    ModelCall,
    hosted_tool,
    named_in,
    with_tools,
)
from attest.relay.meaning.bodies import Object, count, field, objects, unmetered, with_keys, words
from attest.relay.meaning.prompts import prompt_bound
from attest.relay.meaning.usage import Usage, counts_in, total_of

KEYS = words(
    "model messages max_tokens system stream cache_control context_management diagnostics "
    "inference_geo metadata output_config output_format service_tier speed stop_sequences "
    "temperature thinking tool_choice tools top_k top_p anthropic_version anthropic_beta"
)
_PREDEFINED_TOOL = re.compile("(bash|text_editor|computer|memory)_[0-9]{8}")
_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def read_message(body: Object, size: int, _model: str) -> ModelCall:
    """Its thinking counts towards `max_tokens`."""
    tools = objects(body, "tools")
    kinds = [kind for tool in tools if (kind := field(tool, "type")) not in (None, "custom")]
    for kind in kinds:
        if not _PREDEFINED_TOOL.fullmatch(str(kind)):
            raise hosted_tool(kind)
    management = with_keys(body.get("context_management"), ["edits"], "context_management")
    for edit in objects(management, "edits"):
        if not str(field(edit, "type")).startswith("clear_"):
            raise unmetered("compaction, which calls the model again")
    prompt = prompt_bound(size, [body.get("messages"), body.get("system")])
    return ModelCall(
        named_in(body), with_tools(prompt, tools, len(kinds)), count(body, "max_tokens")
    )


def _counting(body: Object, _size: int, _model: str) -> ModelCall:
    return ModelCall(named_in(body), 0)


def read_usage(event: Object, usage: Usage) -> None:
    """A stream reports its input at its start and its output at its end, and may revise either."""
    message = event.get("message", event)
    counts = counts_in(message.get("usage") if isinstance(message, dict) else None)
    usage.parts |= {key: counts[key] for key in (*_INPUT, "output_tokens") if key in counts}
    if usage.parts.keys() >= {"input_tokens", "output_tokens"}:
        usage.note(total_of(usage.parts, *_INPUT), usage.parts["output_tokens"])
    if event.get("type") == "message_delta" and "output_tokens" in counts:
        usage.is_final_at_end = True
    if event.get("type") == "message_stop" and usage.is_final_at_end:
        usage.is_final = True


_VERTEX = "/publishers/anthropic/models/"

ENDPOINTS = (
    Endpoint(re.compile("/v1/messages$"), KEYS, read_message, read_usage),
    Endpoint(
        re.compile(f"(/v1/messages/count_tokens|{_VERTEX}count-tokens:rawPredict)$"),
        KEYS,
        _counting,
        read_usage,
    ),
    Endpoint(
        re.compile(f"{_VERTEX}(?P<model>[^/]+):(raw|streamRaw)Predict$"),
        KEYS,
        read_message,
        read_usage,
    ),
)
