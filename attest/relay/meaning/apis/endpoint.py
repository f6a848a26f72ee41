"""What the relay must know of an endpoint in order to meter it."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attest.base.documents import shown
from attest.errors import Refused
from attest.relay.meaning.bodies import Edits, Object, unmetered
from attest.relay.meaning.prompts import TOOL_TOKENS
from attest.relay.meaning.usage import Usage

# Notes the usage in one event of a stream, or in a whole reply.
ReadUsage = Callable[[Object, Usage], None]


class ModelCall(NamedTuple):
    """What a request's body asks for."""

    models: Sequence[object]  # as the body names them
    prompt: int | None  # a bound on its input; None if only the context window is one
    cap: int | None = 0  # on the output of each choice; None if the call sets none
    choices: int = 1
    prompts: int = 1  # how many inputs it has, each of which may fill a context window
    cap_key: tuple[str, ...] = ()  # where the relay can set a cap
    usual_cap: int = 0  # one that this provider's current models accept
    edits: Edits | None = None  # that make its stream report usage


class Endpoint(NamedTuple):
    """One kind of call to a model."""

    path: re.Pattern[str]  # of its end; a group `model` is the name in the path
    keys: frozenset[str]  # all that its body may have
    read: Callable[[Object, int, str], ModelCall]  # the body, its size, and the path's model
    read_usage: ReadUsage


def named_in(body: Object) -> list[object]:
    """The body's `model`, as a list of one or none."""
    return [] if body.get("model") is None else [body["model"]]


def with_tools(prompt: int | None, tools: Sequence[object], predefined: int = 0) -> int | None:
    """The bound, with room for what the provider adds to a prompt that offers tools."""
    return prompt + TOOL_TOKENS * (1 + predefined) if prompt is not None and tools else prompt


def hosted_tool(kind: object) -> Refused:
    """The refusal of a tool that the provider runs: it calls the model again and again."""
    return unmetered(
        f"the tool {shown(kind)}, which may run at the provider",
        "Offer only the agent's own tools.",
    )
