"""The keys of a `relay` table that say what a key may buy, and what needs the owner's approval."""

import re

from attest.base.documents import DURATION, Key, ListOf, number, shown, text
from attest.base.net.calls import WEBSOCKET, read_pattern
from attest.errors import BadInput

MAX_NAMES = 256
MAX_TOKENS = 1 << 50
CONTEXT_WINDOW = 1 << 21  # tokens, for a rule that states none
APPROVE_WITHIN = 600.0  # seconds, likewise
# Of a model or a tool. It admits an ARN, and needs no escape in a log, a page or a metric.
NAME_PATTERN = "[A-Za-z0-9_@][A-Za-z0-9_@.:/+-]{0,255}"
TOOL = "tool "  # begins an entry of `approve` that names a tool

_NAME = text(pattern=NAME_PATTERN, remedy="Write the exact name, with no wildcard and no space.")


def _approved_call(typed: str) -> str:
    words = typed.split()
    if len(words) != 2 or words[0].lower() != TOOL.strip():
        return read_pattern(typed).replace(f"{WEBSOCKET} ", "GET ")  # its opening is what waits
    if not re.fullmatch(NAME_PATTERN, words[1]):
        raise BadInput(f"{shown(words[1])} is not a tool's name.", "Write it with no wildcard.")
    return TOOL + words[1]


MEANING_KEYS = {
    "models": Key(ListOf(_NAME, MAX_NAMES), 'The only models allowed, like ["gpt-5-mini"].'),
    "max_tokens": Key(number(0, MAX_TOKENS), "How many tokens its calls may use, in and out."),
    "context_window": Key(
        number(1, 1 << 30), "The most input, in tokens, that any of its models accepts."
    ),
    "per": Key(DURATION, 'The period after which its budgets renew, like "30d".'),
    "tools": Key(ListOf(_NAME, MAX_NAMES), "The only tools of an MCP server that may be called."),
    "approve": Key(
        ListOf(text(_approved_call), MAX_NAMES),
        'The calls that wait for the owner, like ["POST /pay", "tool refund"].',
    ),
    "approve_within": Key(DURATION, "How long such a call waits. The default is ten minutes."),
}
