"""What the stand-in replies, whichever API carries the request.

1. A *fact* is a line `name: value` in the user's message, or a key of a tool's JSON result.
2. Offered tools, it calls those that have not been called since the user last spoke. While the
   facts give all the arguments of some, the others wait, so one tool's result can feed the next.
3. It fills each argument from the fact of that name, or else by its type.
4. Otherwise it answers by quoting the tools' results, or else the user's message.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

LABEL = "[stand-in, not a model]"
MAX_QUOTED = 1000

Json = dict[str, Any]


class Part(msgspec.Struct):
    """A piece of a message. One that is no text, such as an image, reads as empty."""

    text: str = ""


class _Property(msgspec.Struct):
    type: str | list[str] = "string"
    enum: list[Any] = []


class _Parameters(msgspec.Struct):
    properties: dict[str, _Property] = {}
    required: list[str] = []


class Function(msgspec.Struct):
    """A tool on offer."""

    name: str
    parameters: _Parameters | None = None


class Message(NamedTuple):
    """One step of the conversation. A tool's result has the role `tool`."""

    role: str
    text: str = ""
    called: tuple[str, ...] = ()


class Call(NamedTuple):
    """A call of a tool, with its arguments as JSON."""

    id: str
    name: str
    arguments: str


class Reply(NamedTuple):
    """Either text or calls. Words stand for tokens."""

    text: str
    calls: list[Call]
    tokens_read: int

    @property
    def tokens_written(self) -> int:
        """A call counts as one token more than its arguments."""
        return len(words(self.text)) + sum(1 + len(words(call.arguments)) for call in self.calls)


def text_of(content: str | list[Part] | None) -> str:
    """A message's content, in any of its forms, as one text."""
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


def words(text: str) -> list[str]:
    """The pieces in which `text` is streamed."""
    return re.findall(r"\S+\s*|\s+", text)


def reply(messages: list[Message], tools: list[Function], choice: str | Function | None) -> Reply:
    """Apply the rules. `choice` is the request's `tool_choice`."""
    last = max((n for n, each in enumerate(messages) if each.role == "user"), default=-1)
    question, since = messages[last].text if last >= 0 else "", messages[last + 1 :]
    results = [each.text for each in since if each.role == "tool"]
    facts = _facts(question, results)
    read = sum(len(each.text.split()) for each in messages)

    if isinstance(choice, Function):
        chosen = [tool for tool in tools if tool.name == choice.name]
    else:
        called = {name for each in since for name in each.called}
        unused = [tool for tool in tools if tool.name not in called and choice != "none"]
        ready = [tool for tool in unused if _is_ready(tool, facts)]
        chosen = ready or unused or (tools if choice == "required" else [])
    if chosen:
        calls = [
            Call(f"call_{len(messages)}_{n}", tool.name, _arguments(tool, facts))
            for n, tool in enumerate(chosen)
        ]
        return Reply("", calls, read)
    source, quoted = ("The tools said", " ".join(results)) if results else ("You said", question)
    return Reply(f"{LABEL} {source}: {quoted[:MAX_QUOTED]}", [], read)


def _facts(question: str, results: list[str]) -> dict[str, str]:
    lines = (line.partition(":") for line in question.splitlines())
    stated: Json = {name: value.strip() for name, _, value in lines}
    for result in results:
        with suppress(msgspec.DecodeError, RecursionError):
            stated |= msgspec.json.decode(result, type=Json)
    return {name.strip().lower().replace(" ", "_"): str(value) for name, value in stated.items()}


def _is_ready(tool: Function, facts: dict[str, str]) -> bool:
    return not tool.parameters or all(name.lower() in facts for name in tool.parameters.required)


def _arguments(tool: Function, facts: dict[str, str]) -> str:
    parameters = tool.parameters or _Parameters()
    return json.dumps(
        {
            name: _value(wanted, facts.get(name.lower(), ""))
            for name, wanted in parameters.properties.items()
            if name.lower() in facts or name in parameters.required
        }
    )


def _value(wanted: _Property, stated: str) -> object:
    if wanted.enum:
        return stated if stated in wanted.enum else wanted.enum[0]
    digits = re.search(r"-?[0-9]{1,15}(\.[0-9]+)?", stated.replace(",", ""))
    number = float(digits[0]) if digits else 0.0
    values = {"string": stated, "number": number, "integer": int(number), "array": [], "object": {}}
    values["boolean"] = stated.lower() in ("true", "yes")
    kinds = [wanted.type] if isinstance(wanted.type, str) else wanted.type
    return next((values[kind] for kind in kinds if kind in values), None)
