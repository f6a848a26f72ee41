"""Which secrets a policy relays, and within what budgets.

A secret is relayed by every grant that gives it, or by none.
"""

from collections.abc import Mapping, Sequence

from attest.base.documents import Place
from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.policy.model import NO_BUDGET, Grant

BUDGETS = ("max_requests", "max_bytes", "max_tokens")


def relayed_secrets(grants: Sequence[Grant]) -> set[tuple[str, str]]:
    """Each as its agent and its name."""
    return {(grant.agent, name) for grant in grants for name in grant.relay}


def exposed_by(grant: Grant, relayed: set[tuple[str, str]]) -> list[str]:
    """Those of the `relayed` secrets that this grant would release."""
    released = (name for name in grant.secrets if name not in grant.relay)
    return [name for name in released if (grant.agent, name) in relayed]


def rules_of(grants: Sequence[Grant], name: str) -> list[RelayRule]:
    """The rules by which these grants relay one secret."""
    return [grant.relay[name] for grant in grants if name in grant.relay]


def has_budget(rule: RelayRule) -> bool:
    """Whether the rule limits how much of its secret is spent."""
    return any(getattr(rule, key) is not None for key in BUDGETS)


def token_secrets(relays: Sequence[Mapping[str, RelayRule]]) -> set[str]:
    """The secrets to which a budget of tokens that names none applies.

    Those are the ones whose rules count tokens. If no rule does, it applies to all: calls that
    cannot be metered are then refused, where otherwise the budget would silently limit nothing.
    """
    counting = {name for relay in relays for name, rule in relay.items() if rule.counts_tokens}
    return counting or {name for relay in relays for name in relay}


def unbudgeted(grant: Grant) -> list[str]:
    """The secrets that the grant relays with no budget, and with no waiver of one."""
    return [
        name
        for name, rule in grant.relay.items()
        if not has_budget(rule) and NO_BUDGET + name not in grant.waive
    ]


def budget_refusal(grant: Grant) -> Refused | None:
    """What a hardware broker says to `allow`, if the grant lacks a budget."""
    if not (names := unbudgeted(grant)):
        return None
    waivers = " ".join(f"--waive {NO_BUDGET}{name}" for name in names)
    return Refused(
        "budget-needed",
        f"A hijacked agent could spend {', '.join(names)} without limit.",
        f"Set a budget with --max-requests N, --max-bytes SIZE or --max-tokens N, "
        f"or add: {waivers}",
    )


def require_budgets(grants: Sequence[Grant]) -> None:
    """What a hardware broker demands of a whole policy."""
    lacking = [
        f"\n  grant {number}: {grant.agent}/{name}"
        for number, grant in enumerate(grants, 1)
        for name in unbudgeted(grant)
    ]
    if lacking:
        raise Refused(
            "budget-needed",
            f"A hijacked agent could spend these without limit:{''.join(lacking)}",
            "Give each relay rule max_requests, max_bytes or max_tokens, "
            f'or its grant waive = ["{NO_BUDGET}NAME"].',
        )


def check_none_exposed(grants: Sequence[Grant], place: Place) -> None:
    """Note a fault for each grant that releases a secret which another relays."""
    relayed = relayed_secrets(grants)
    for index, grant in enumerate(grants):
        for name in exposed_by(grant, relayed):
            (place / index / "secrets").fault(
                f"This releases {grant.agent}/{name}, which another grant relays.",
                "Relay it in every grant, or withdraw this one (`allow --only` does).",
            )
