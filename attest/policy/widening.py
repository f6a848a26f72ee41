"""What a manifest's grant would give beyond the agent's earlier grants. Pure."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from msgspec.structs import replace

from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.policy.carry_relay import loosenings
from attest.policy.model import Grant
from attest.policy.relaying import rules_of


def additions(grant: Grant, earlier: Sequence[Grant]) -> list[str]:
    """The permissions that are new to this TEE, if there is any earlier grant."""
    given = {each for old in earlier if old.tee == grant.tee for each in _permissions(old)}
    added = [each for each in _permissions(grant) if each not in given] if earlier else []
    for name, rule in grant.relay.items():
        added += loosenings(name, rule, rules_of(earlier, name))
    return added


def widening_refusal(grant: Grant, earlier: Sequence[Grant]) -> Refused | None:
    """For the two additions that an edit of the manifest does not show the owner to have meant.

    A key that is relayed to another server is disclosed to it, and one that is spent as another
    kind, client or scope buys something else. And the same measurement has the same manifest, so
    whatever its grants lack, the owner took out of the policy.
    """
    same_code = [old for old in earlier if old.measurements == grant.measurements]
    # What another TEE still has is no reason to give it back. A TEE's first grant goes by the rest.
    same_tee = [old for old in same_code if old.tee == grant.tee]
    same_code = same_tee or [replace(old, tee=grant.tee) for old in same_code]
    causes = [
        *_moved_keys(grant, earlier),
        *(f"give back {each}" for each in _taken_out(grant, same_code)),
    ]
    if not causes:
        return None
    return Refused(
        "widening-unasked",
        "Beyond what the policy allows now, this would:" + "".join(f"\n  {c}" for c in causes),
        "If you mean that, add --widen. A new server gets the key's present value.",
    )


def _permissions(grant: Grant) -> list[str]:
    return [
        *(f"the secret {name}" for name in grant.secrets),
        *(f"the name {name}" for name in grant.names),
        *(f"the caller {caller}" for caller in grant.callers),
        *(["calls from anyone"] if grant.public else []),
        *(f"calls to the agent {agent}" for agent in grant.calls),
        *(
            f"{call} at {rule.authority} with {name}"
            for name, rule in grant.relay.items()
            for call in (*rule.allow, *rule.permit)
        ),
    ]


def _moved_keys(grant: Grant, earlier: Sequence[Grant]) -> Iterator[str]:
    for name, rule in grant.relay.items():
        if not (before := [old.relay[name] for old in earlier if name in old.relay]):
            continue
        if not any(_is_within(rule, old) for old in before):
            yield f"send {name} to {_server(rule)}, and not to {_server(before[-1])}"
        if (endpoint := rule.token_endpoint) and not any(
            old.token_url == rule.token_url and _is_within(endpoint, old.token_endpoint or old)
            for old in before
        ):
            yield f"get tokens for {name} from {rule.token_url}, at {_server(endpoint)}"
        if rule.query and all(old.query != rule.query for old in before):
            yield f"put {name} in the query parameter {rule.query}, which a server may keep or echo"
        if not any(_is_same_identity(rule, old) for old in before):
            now, was = (each.identity or "a static key" for each in (rule, before[-1]))
            yield f"spend {name} as {now}, and not as {was}"


def _is_within(rule: RelayRule, old: RelayRule) -> bool:
    same = (old.authority, old.ca) == (rule.authority, rule.ca)
    return same and (old.private or not rule.private)


def _is_same_identity(rule: RelayRule, old: RelayRule) -> bool:
    """Fixing a user name that the agent could choose before only narrows the rule."""
    return old.identity in (rule.identity, replace(rule, user=None).identity)


def _server(rule: RelayRule) -> str:
    roots = f"the CA {sha256(rule.ca.encode()).hexdigest()[:8]}" if rule.ca else "public roots"
    return f"{rule.authority} under {roots}{' at any address' if rule.private else ''}"


def _taken_out(grant: Grant, same_code: Sequence[Grant]) -> Iterator[str]:
    yield from additions(grant, same_code)
    for name, rule in grant.relay.items():
        before = [old.relay[name] for old in same_code if name in old.relay]
        in_headers = [old.header for old in before if old.header or not old.query]
        if (
            before
            and (rule.header or not rule.query)
            and {None, rule.header}.isdisjoint(in_headers)
        ):
            yield f"{name} in {rule.header or 'any usual header'}"
