"""An upper bound on the input tokens of a call, from its body alone.

No token is shorter than a byte, so the body's length bounds its text. An image that the body
carries has a fixed allowance. All else, such as a URL, a file's id, a PDF or audio, could be any
number of tokens, and has no bound but the model's context window.

A part of an unknown type is refused. It may be an order, as Anthropic's `tool_addition` is, which
can bring in a tool that calls another model.
"""

from collections.abc import Iterable

from attest.base.documents import shown
from attest.relay.meaning.bodies import Object, field, unmetered, words

IMAGE_TOKENS = 50_000  # gpt-4o-mini counts the most for one image: 48,169
TEMPLATE_TOKENS = 128  # for what a provider puts around the messages
TOOL_TOKENS = 2048  # for its instructions on using tools, and for each tool that it defines

# In all four providers' messages, these hold text, or more such objects.
_TEXT_KEYS = words(
    "role content type text name id status phase refusal cache_control ttl namespace "
    "tool_calls tool_call_id function_call function custom index call_id output summary "
    "reasoning reasoning_content encrypted_content detail title "
    "thinking signature tool_use_id is_error "
    "parts thought thoughtSignature thought_signature functionCall functionResponse "
    "function_response toolUse toolResult toolUseId cachePoint reasoningContent reasoningText "
    "redactedContent guardContent qualifiers"
)
_TEXT_TYPES = words(
    "text input_text output_text summary_text reasoning_text refusal message function custom "
    "function_call function_call_output custom_tool_call custom_tool_call_output reasoning "
    "thinking redacted_thinking tool_use tool_result ephemeral default image image_url input_image"
)
_UNSIZED_TYPES = words(
    "file input_file document document_url input_audio audio_url input_video video_url "
    "search_result item_reference tool_reference compaction computer_call computer_call_output "
    "computer_screenshot local_shell_call local_shell_call_output apply_patch_call "
    "apply_patch_call_output"
)
# Of any shape, and never fetched: a tool's data, and what clients echo from an earlier reply.
_PLAIN_DATA = words(
    "input args arguments response json parsed parsed_arguments annotations citations logprobs "
    "caller prompt_cache_breakpoint reasoning_details thinking_blocks extra_content "
    "provider_specific_fields"
)
_MEDIA_TYPES = words("media_type mimeType mime_type")


def prompt_bound(size: int, messages: Iterable[object]) -> int | None:
    """For a body of `size` bytes, or None if only the context window bounds it."""
    bound, pending, is_sized = size + TEMPLATE_TOKENS, list(messages), True
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            is_sized &= _has_sized_type(value)
            has_others = False
            for key, inner in value.items():
                if key in _TEXT_KEYS:
                    pending.append(inner)
                elif (encoded := _inline_image(key, inner)) is not None:
                    bound += IMAGE_TOKENS - len(encoded)
                elif not (inner in (None, []) or _is_plain_data(value, key)):
                    has_others = True
            if has_others:
                _require_no_order(value)
                is_sized = False
    return bound if is_sized else None


def _has_sized_type(item: Object) -> bool:
    kind = item.get("type")
    if kind is None:  # in OpenAI's responses, an id by itself names a stored item
        return not ("id" in item and item.keys().isdisjoint(("content", "name", "function")))
    if not (isinstance(kind, str) and (kind in _TEXT_TYPES or kind in _UNSIZED_TYPES)):
        raise unmetered(f"input of the type {shown(kind)}")
    return bool(item.get("encrypted_content")) if kind == "reasoning" else kind in _TEXT_TYPES


def _is_plain_data(item: Object, key: str) -> bool:
    return key in _PLAIN_DATA or (key == "data" and item.get("type") == "redacted_thinking")


def _require_no_order(item: Object) -> None:
    """An unknown key must not offer tools, nor hide a part's type or its parts from us."""
    field(item, "type")
    field(item, "content")
    if field(item, "tools") is not None:
        raise unmetered("tools that are offered within the input")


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
