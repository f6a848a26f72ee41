"""An upper bound on the input tokens of a call, from its body alone.

No token is shorter than a byte, so the body's length bounds its text. An image that the body
carries has a fixed allowance. All else, such as a URL, a file's id, a PDF or audio, could be any
number of tokens, and has no bound but the model's context window.
"""

from collections.abc import Iterable

from attest.relay.meaning.bodies import words

IMAGE_TOKENS = 50_000  # gpt-4o-mini counts the most for one image: 48,169
TEMPLATE_TOKENS = 128  # for what a provider puts around the messages
TOOL_TOKENS = 2048  # for its instructions on using tools, and for each tool that it defines

# In all four providers' messages, these hold text, or more such objects.
_TEXT_KEYS = words(
    "role content type text name id status phase refusal annotations logprobs cache_control ttl "
    "tool_calls tool_call_id function_call function custom arguments index call_id output summary "
    "reasoning reasoning_content encrypted_content detail caller citations title "
    "thinking signature tool_use_id is_error "
    "parts thought thoughtSignature thought_signature functionCall functionResponse "
    "function_response toolUse toolResult toolUseId cachePoint reasoningContent reasoningText "
    "redactedContent guardContent qualifiers"
)
_TEXT_TYPES = words(
    "text input_text output_text summary_text reasoning_text refusal message function custom "
    "function_call function_call_output custom_tool_call custom_tool_call_output reasoning "
    "thinking tool_use tool_result ephemeral default direct image image_url input_image"
)
_PLAIN_DATA = words("input args response json parsed parsed_arguments")  # a tool's, of any shape
_MEDIA_TYPES = words("media_type mimeType mime_type")


def prompt_bound(size: int, messages: Iterable[object]) -> int | None:
    """For a body of `size` bytes, or None if only the context window bounds it."""
    bound, pending = size + TEMPLATE_TOKENS, list(messages)
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if _is_reference(value):
                return None
            for key, inner in value.items():
                if key in _TEXT_KEYS:
                    pending.append(inner)
                elif (encoded := _inline_image(key, inner)) is not None:
                    bound += IMAGE_TOKENS - len(encoded)
                elif inner is not None and key not in _PLAIN_DATA:
                    return None
    return bound


def _is_reference(item: dict[str, object]) -> bool:
    kind = item.get("type")
    if kind is None:  # in OpenAI's responses, an id by itself names a stored item
        return "id" in item and item.keys().isdisjoint(("content", "name", "function"))
    if kind == "reasoning":
        return not item.get("encrypted_content")
    return not (isinstance(kind, str) and kind in _TEXT_TYPES)


def _inline_image(key: str, value: object) -> str | None:
    """The encoded image, if `value` is one and nothing more."""
    match key, value:
        case "image_url", {"url": str(url), **rest} if rest.keys() <= {"detail"}:
            return _inline_image(key, url)
        case "image_url", str(url) if url.startswith("data:image/"):
            return url
        case (("source" | "inlineData" | "inline_data"), {"data": str(data), **rest}):
            if rest.pop("type", "base64") == "base64" and len(rest) == 1:
                [(name, media)] = rest.items()
                return data if name in _MEDIA_TYPES and str(media).startswith("image/") else None
        case "image", {"source": {"bytes": str(data), **others}, **rest} if not others:
            return data if rest.keys() == {"format"} else None
    return None
