"""Carrying the restrictions of a secret's earlier relay rules over to its new one. Pure."""

from collections.abc import Collection, Sequence
from math import inf
from typing import Any

from msgspec.structs import replace

from attest.base.net.meaning_keys import APPROVE_WITHIN, CONTEXT_WINDOW
from attest.base.net.relayed import RelayRule
from attest.policy.relaying import BUDGETS, has_budget

NAME_LISTS = ("models", "tools")
RELAY_RESTRICTIONS = (*BUDGETS, "per", *NAME_LISTS, "context_window", "approve", "approve_within")


def strictest_rule(
    rule: RelayRule, earlier: Sequence[RelayRule], overridden: Collection[str]
) -> RelayRule:
    """The rule under the restrictions of `earlier`, but for `overridden`."""
    every = [rule, *earlier]
    # The lowest limit in the longest period is within each of the budgets. None never renews.
    periods = [each.per for each in every if has_budget(each) or each.per]
    # A larger window reserves more. A rule has a say only in what it makes use of.
    windows = [each.context_window for each in every if each.counts_tokens or each.context_window]
    waits = [each.approve_within for each in every if each.approve or each.approve_within]
    strictest: dict[str, Any] = {
        **{key: min(stated(every, key), default=None) for key in BUDGETS},
        "per": max(periods, key=lambda per: per or inf, default=None),
        **{key: common(stated(every, key)) for key in NAME_LISTS},
        "context_window": max(windows, key=lambda size: size or CONTEXT_WINDOW, default=None),
        "approve": tuple(dict.fromkeys(call for each in every for call in each.approve)),
        "approve_within": min(waits, key=lambda wait: wait or APPROVE_WITHIN, default=None),
    }
    return replace(rule, **{key: strictest[key] for key in strictest if key not in overridden})


def stated(holders: Sequence[object], key: str) -> list[Any]:
    """The values of those that have one."""
    return [value for holder in holders if (value := getattr(holder, key)) is not None]


def common(lists: Sequence[Sequence[str]]) -> tuple[str, ...] | None:
    """What is in all of the lists, in the order of the first. None if there is no list."""
    if not lists:
        return None
    shared = set(lists[0]).intersection(*lists[1:])
    return tuple(item for item in lists[0] if item in shared)


def loosenings(name: str, rule: RelayRule, earlier: Sequence[RelayRule]) -> list[str]:
    """The models, tools and unapproved calls that `earlier`, taken together, did not allow."""
    found = []
    for key in NAME_LISTS:
        kind, asked = key.removesuffix("s"), getattr(rule, key)
        if (before := common(stated(earlier, key))) is not None:
            added = [f"the {kind} {each}" for each in asked or () if each not in before]
            found += [f"any {kind}"] if asked is None else added
    held = dict.fromkeys(call for old in earlier for call in old.approve)
    found += [f"{call} unapproved" for call in held if call not in rule.approve]
    return [f"{each} with {name}" for each in found]
