"""Gemini's content and embeddings, in Google's own API and in Vertex."""

import re

from attest.relay.meaning.apis.endpoint import (
    Endpoint,
    ModelCall,
    hosted_tool,
    named_in,
    with_tools,
)
from attest.relay.meaning.bodies import Object, count, objects, unmetered, with_keys, words
from attest.relay.meaning.prompts import prompt_bound
from attest.relay.meaning.usage import MAX_REPORTED, Usage, counts_in, total_of
from attest.relay.screening import ambiguous


def _snake(key: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def _both_ways(text: str) -> frozenset[str]:
    """Google's servers read `topK` and `top_k` alike, and its clients send either."""
    return words(f"{text} {_snake(text)}")


_KEYS = _both_ways(
    "model contents systemInstruction generationConfig safetySettings tools toolConfig "
    "cachedContent labels serviceTier store modelArmorConfig"
)
_CONFIG = _both_ways(
    "candidateCount maxOutputTokens temperature topK topP seed stopSequences presencePenalty "
    "frequencyPenalty logprobs responseLogprobs responseMimeType responseSchema responseFormat "
    "responseJsonSchema responseModalities thinkingConfig mediaResolution audioTimestamp "
    "speechConfig imageConfig enableEnhancedCivicAnswers"
)
_EMBEDDING_KEYS = _both_ways("model content taskType title outputDimensionality embedContentConfig")
_INSTANCE = _both_ways("content taskType title mimeType")
_OWN_TOOLS = _both_ways("functionDeclarations")


def _spelt(holder: Object, key: str, snake: str) -> str:
    """The spelling that this object uses."""
    if key in holder and snake in holder:
        raise ambiguous(f"it has both `{key}` and `{snake}`")
    return snake if snake in holder else key


def _generation(body: Object, size: int, _model: str) -> ModelCall:
    """Its thoughts count towards `maxOutputTokens`."""
    for kind in (kind for tool in objects(body, "tools") for kind in tool):
        if kind not in _OWN_TOOLS:
            raise hosted_tool(kind)
    config_key = _spelt(body, "generationConfig", "generation_config")
    config = with_keys(body.get(config_key), _CONFIG, config_key)
    cap_key = _spelt(config, "maxOutputTokens", "max_output_tokens")
    system = body.get(_spelt(body, "systemInstruction", "system_instruction"))
    cached = body.get(_spelt(body, "cachedContent", "cached_content"))
    prompt = prompt_bound(size, [body.get("contents"), system])
    return ModelCall(
        _models([body]),
        with_tools(prompt, objects(body, "tools")) if cached is None else None,
        count(config, cap_key),
        choices=count(config, _spelt(config, "candidateCount", "candidate_count")) or 1,
        cap_key=(config_key, cap_key),
        usual_cap=8192,
    )


def _embedding(body: Object, size: int, _model: str) -> ModelCall:
    """`batchEmbedContents` is answered at once, and is how the SDK asks for any embedding."""
    requests = [with_keys(each, _EMBEDDING_KEYS, "a request") for each in objects(body, "requests")]
    contents = [each.get("content") for each in (body, *requests)]
    bound = prompt_bound(size, contents)
    return ModelCall(_models([body, *requests]), bound, prompts=len(requests) or 1)


def _prediction(body: Object, size: int, model: str) -> ModelCall:
    """Vertex's text embeddings share this method with images, video and deployed models."""
    if "embedding" not in model:
        raise unmetered("a prediction that is no text embedding", "Relay it with a second secret.")
    instances = [with_keys(each, _INSTANCE, "an instance") for each in objects(body, "instances")]
    bound = prompt_bound(size, [each.get("content") for each in instances])
    return ModelCall((), bound, prompts=len(instances) or 1)


def _counting(body: Object, _size: int, _model: str) -> ModelCall:
    return ModelCall(_models([body]), 0)


def _models(holders: list[Object]) -> list[object]:
    named = (model for holder in holders for model in named_in(holder))
    return [each.removeprefix("models/") if isinstance(each, str) else each for each in named]


def _generation_usage(event: Object, usage: Usage) -> None:
    """Each chunk has a running total, and none says that it is the last."""
    counts = counts_in(event.get("usageMetadata"))
    if "totalTokenCount" in counts:
        usage.note(
            total_of(counts, "promptTokenCount", "toolUsePromptTokenCount"),
            total_of(counts, "candidatesTokenCount", "thoughtsTokenCount"),
            counts["totalTokenCount"],
        )
    match event:
        case {"error": _}:
            usage.is_final_at_end = False
        case {"candidates": [*_, {"finishReason": _}]} | {"promptFeedback": {"blockReason": _}}:
            usage.is_final_at_end = True


def _embedding_usage(event: Object, usage: Usage) -> None:
    usage.note(total_of(counts_in(event.get("usageMetadata")), "promptTokenCount"), 0)


def _prediction_usage(event: Object, usage: Usage) -> None:
    predictions, tokens = event.get("predictions"), 0
    for prediction in predictions if isinstance(predictions, list) else ():
        match prediction:
            case {"embeddings": {"statistics": {"token_count": int(n) | float(n)}}} if n > 0:
                tokens += int(min(n, MAX_REPORTED))
            case _:
                return
    usage.note(tokens, 0)


def _path(methods: str) -> re.Pattern[str]:
    return re.compile(f"/models/(?P<model>[^/]+):({methods})$")


ENDPOINTS = (
    Endpoint(_path("generateContent|streamGenerateContent"), _KEYS, _generation, _generation_usage),
    Endpoint(_path("embedContent"), _EMBEDDING_KEYS, _embedding, _embedding_usage),
    Endpoint(_path("batchEmbedContents"), words("requests"), _embedding, _embedding_usage),
    Endpoint(_path("predict"), words("instances parameters"), _prediction, _prediction_usage),
    Endpoint(_path("countTokens"), _KEYS, _counting, _generation_usage),
)
