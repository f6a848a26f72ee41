"""What a manifest's grant would give beyond the agent's earlier grants. Pure."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from attest.base.net.relayed import RelayRule
from attest.errors import Refused
from attest.policy.carry_relay import loosenings
from attest.policy.model import Grant
from attest.policy.relaying import rules_of


def additions(grant: Grant, earlier: Sequence[Grant]) -> list[str]:
    """The secrets and relayed calls that none of `earlier` gave, if there is any such grant."""
    given = {permission for old in earlier for permission in _permissions(old)}
    added = [each for each in _permissions(grant) if each not in given] if earlier else []
    for name, rule in grant.relay.items():
        added += loosenings(name, rule, rules_of(earlier, name))
    return added


def widening_refusal(grant: Grant, earlier: Sequence[Grant]) -> Refused | None:
    """For the two additions that an edit of the manifest does not show the owner to have meant.

    A key that is relayed to another server is disclosed to it. And the same measurement has the
    same manifest, so whatever its grants lack, the owner took out of the policy.
    """
    same_code = [old for old in earlier if old.measurements == grant.measurements]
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
        *(
            f"{call} at {rule.authority} with {name}"
            for name, rule in grant.relay.items()
            for call in rule.allow
        ),
    ]


def _moved_keys(grant: Grant, earlier: Sequence[Grant]) -> Iterator[str]:
    for name, rule in grant.relay.items():
        before = [old.relay[name] for old in earlier if name in old.relay]
        same = (old for old in before if (old.authority, old.ca) == (rule.authority, rule.ca))
        if before and not any(old.private or not rule.private for old in same):
            yield f"send {name} to {_server(rule)}, and not to {_server(before[-1])}"


def _server(rule: RelayRule) -> str:
    roots = f"the CA {sha256(rule.ca.encode()).hexdigest()[:8]}" if rule.ca else "public roots"
    return f"{rule.authority} under {roots}{' at any address' if rule.private else ''}"


def _taken_out(grant: Grant, same_code: Sequence[Grant]) -> Iterator[str]:
    yield from additions(grant, same_code)
    for name, rule in grant.relay.items():
        headers = {old.relay[name].header for old in same_code if name in old.relay}
        if headers and headers.isdisjoint({None, rule.header}):
            yield f"{name} in {rule.header or 'any usual header'}"
