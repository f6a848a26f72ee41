"""The restrictions of every rule that holds for a call, taken together."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attest.base.net.meaning_keys import APPROVE_WITHIN, CONTEXT_WINDOW, TOOL
from attest.base.net.relayed import RelayRule


class Terms(NamedTuple):
    """None sets no restriction. With the defaults, the relay reads no body."""

    metered: bool = False  # whether every call must be one whose tokens can be counted
    models: frozenset[str] | None = None
    context_window: int = CONTEXT_WINDOW
    tools: frozenset[str] | None = None
    approve: frozenset[str] = frozenset()
    approve_within: float = APPROVE_WITHIN

    @property
    def is_mcp(self) -> bool:
        """Whether the relay must know the tool that each message calls."""
        return _is_mcp(self)


NO_TERMS = Terms()


def has_terms(rule: RelayRule) -> bool:
    """Whether the rule says anything about what a call buys."""
    return rule.counts_tokens or rule.tools is not None or bool(rule.approve)


def _is_mcp(rule: RelayRule | Terms) -> bool:
    return rule.tools is not None or any(each.startswith(TOOL) for each in rule.approve)


def terms_of(rules: Sequence[RelayRule], *, job_counts_tokens: bool = False) -> Terms:
    """The strictest of each, so that a second grant can loosen nothing."""
    if not (job_counts_tokens or any(map(has_terms, rules))):
        return NO_TERMS
    counting = [rule for rule in rules if rule.counts_tokens]
    waits = [rule.approve_within or APPROVE_WITHIN for rule in rules if rule.approve]
    models, tools = [rule.models for rule in rules], [rule.tools for rule in rules]
    # Alone, a rule on tools passes no call to a model, and a rule on tokens no call of a tool.
    if mcp_rules := [rule for rule in rules if _is_mcp(rule)]:
        models += [() for rule in mcp_rules if not rule.counts_tokens]
        tools += [() for rule in counting if not _is_mcp(rule)]
    return Terms(
        metered=job_counts_tokens or bool(counting),
        models=_common(models),
        context_window=max(rule.context_window or CONTEXT_WINDOW for rule in counting or rules),
        tools=_common(tools),
        approve=frozenset(pattern for rule in rules for pattern in rule.approve),
        approve_within=min(waits, default=APPROVE_WITHIN),
    )


def _common(lists: Iterable[Sequence[str] | None]) -> frozenset[str] | None:
    stated = [frozenset(names) for names in lists if names is not None]
    return frozenset.intersection(*stated) if stated else None
