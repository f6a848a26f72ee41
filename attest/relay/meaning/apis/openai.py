"""OpenAI's chat completions, responses and embeddings, as Azure and others also serve them."""

import re

from attest.relay.meaning.apis.endpoint import (
    Endpoint,
    ModelCall,
    hosted_tool,
    named_in,
    with_tools,
)
from attest.relay.meaning.bodies import (
    Object,
    count,
    field,
    objects,
    switch,
    unmetered,
    with_keys,
    words,
)
from attest.relay.meaning.prompts import prompt_bound
from attest.relay.meaning.usage import Usage, counts_in, total_of

_USUAL_CAP = 16_384
_MODEL = r"(/(?i:deployments|engines|models)/(?P<model>.+?)(/v1)?)?"  # Azure goes by the deployment
_COMMON = (
    "model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_options "
    "prompt_cache_retention safety_identifier service_tier store stream stream_options "
    "temperature tool_choice tools top_logprobs top_p user "
)
_CHAT_KEYS = words(
    _COMMON + "messages audio frequency_penalty function_call functions logit_bias logprobs "
    "max_completion_tokens max_tokens modalities n prediction presence_penalty reasoning_effort "
    "response_format seed stop verbosity "
    # Those of compatible servers. None chooses a model, a tool, a cap or a number of answers.
    "top_k min_p repetition_penalty random_seed safe_prompt usage provider transforms thinking "
    "enable_thinking reasoning include_reasoning reasoning_format chat_template_kwargs "
    "structured_outputs guided_json guided_choice guided_regex"
)
_RESPONSE_KEYS = words(
    _COMMON + "input background conversation include instructions max_output_tokens "
    "max_tool_calls previous_response_id prompt reasoning text truncation"
)
_OWN_TOOLS = ("function", "custom")
_PREDEFINED_TOOLS = ("computer", "computer_use_preview", "local_shell", "apply_patch")
_STREAM_OPTIONS = words("include_usage include_obfuscation")
_STORED_INPUT = ("previous_response_id", "conversation", "prompt")
_CHAT_TOTALS = ("completion_tokens", "total_tokens")
_REASONING = words("effort summary generate_summary context enabled exclude")
_TEMPLATE_SWITCHES = words("enable_thinking thinking reasoning_effort")  # others become prompt
_LAST_EVENTS = (None, "response.completed", "response.incomplete", "response.failed")
_CHAT_CAP = ("max_completion_tokens",)
_OPENAI_HOST = re.compile(r".+\.(openai\.com|azure\.(com|us|cn)|azure-api\.net)")
_OPENAI_MODEL = re.compile("gpt-[0-9]|o[0-9]")


def for_server(call: ModelCall, host: str, model: str) -> ModelCall:
    """OpenAI's reasoning models refuse `max_tokens`. Many other servers know no other cap."""
    if call.cap_key != _CHAT_CAP or _OPENAI_HOST.fullmatch(host) or _OPENAI_MODEL.match(model):
        return call
    # Mistral refuses `stream_options`, and reports usage unasked.
    edits = None if host.endswith(".mistral.ai") else call.edits
    return call._replace(cap_key=("max_tokens",), edits=edits)


def _chat(body: Object, size: int, _model: str) -> ModelCall:
    prompt = _with_tools(body, prompt_bound(size, [body.get("messages")]))
    with_keys(body.get("reasoning"), _REASONING, "reasoning")
    with_keys(body.get("chat_template_kwargs"), _TEMPLATE_SWITCHES, "chat_template_kwargs")
    choices = count(body, "n") or 1
    if body.get("prediction") is not None and prompt:
        prompt += choices * size  # the predicted tokens that the model rejects are billed too
    options = with_keys(body.get("stream_options"), _STREAM_OPTIONS, "stream_options")
    silent = switch(body, "stream") and not switch(options, "include_usage")
    return ModelCall(
        _models(body),
        prompt,
        count(body, "max_completion_tokens", "max_tokens"),
        choices,
        cap_key=_CHAT_CAP,
        usual_cap=_USUAL_CAP,
        edits={("stream_options", "include_usage"): True} if silent else None,
    )


def _response(body: Object, size: int, _model: str) -> ModelCall:
    if switch(body, "background"):
        raise unmetered("a call that goes on in the background")
    with_keys(body.get("reasoning"), _REASONING, "reasoning")
    prompt = _with_tools(body, prompt_bound(size, [body.get("input"), body.get("instructions")]))
    return ModelCall(
        _models(body),
        None if any(body.get(key) is not None for key in _STORED_INPUT) else prompt,
        count(body, "max_output_tokens"),
        cap_key=("max_output_tokens",),
        usual_cap=_USUAL_CAP,
    )


def _embedding(body: Object, size: int, _model: str) -> ModelCall:
    inputs = body.get("input")
    prompts = len(inputs) if isinstance(inputs, list) else 1
    return ModelCall(named_in(body), prompt_bound(size, [inputs]), prompts=prompts or 1)


def _counting(body: Object, _size: int, _model: str) -> ModelCall:
    return ModelCall(named_in(body), 0)


def _models(body: Object) -> list[object]:
    moderation = with_keys(body.get("moderation"), ("model", "policy"), "moderation")
    if moderation and not named_in(body):  # or it would pass for the model that answers
        raise unmetered("`moderation` in a call that has no `model`")
    return [*named_in(body), *named_in(moderation)]


def _with_tools(body: Object, prompt: int | None) -> int | None:
    kinds = []
    for tool in objects(body, "tools"):
        is_group = field(tool, "type") == "namespace" and field(tool, "tools")
        kinds += [field(each, "type") for each in (objects(tool, "tools") if is_group else [tool])]
    for kind in kinds:
        if kind not in (*_OWN_TOOLS, *_PREDEFINED_TOOLS):
            raise hosted_tool(kind)
    predefined = sum(kind in _PREDEFINED_TOOLS for kind in kinds)
    return with_tools(prompt, kinds or objects(body, "functions"), predefined)


def _chat_usage(event: Object, usage: Usage) -> None:
    counts = counts_in(event.get("usage"))
    if "prompt_tokens" in counts and not counts.keys().isdisjoint(_CHAT_TOTALS):
        usage.note(counts["prompt_tokens"], *(total_of(counts, key) for key in _CHAT_TOTALS))
        usage.is_final = not event.get("choices")  # some servers put a running total in each chunk


def _response_usage(event: Object, usage: Usage) -> None:
    response = event.get("response", event)  # in a stream, only the last event's has a usage
    counts = counts_in(response.get("usage") if isinstance(response, dict) else None)
    if counts.keys() >= {"input_tokens", "output_tokens"}:
        usage.note(counts["input_tokens"], counts["output_tokens"], counts.get("total_tokens", 0))
        usage.is_final = event.get("type") in _LAST_EVENTS


ENDPOINTS = (
    Endpoint(re.compile(f"{_MODEL}/chat/completions$"), _CHAT_KEYS, _chat, _chat_usage),
    Endpoint(re.compile(f"{_MODEL}/responses$"), _RESPONSE_KEYS, _response, _response_usage),
    Endpoint(re.compile("/responses/input_tokens$"), _RESPONSE_KEYS, _counting, _response_usage),
    Endpoint(
        re.compile(f"{_MODEL}/embeddings$"),
        words("model input dimensions encoding_format user"),
        _embedding,
        _chat_usage,
    ),
)
