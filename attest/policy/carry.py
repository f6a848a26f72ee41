"""Carrying the restrictions of an agent's earlier grants over to its new one. Pure.

Each restriction takes its strictest value among the grants. What loosens a grant (TCB statuses,
advisories, audiences, waivers, longer leases or graces) is never carried.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from attest.base.documents import shown
from attest.errors import BadInput, Refused
from attest.evidence.verifier import DEFAULT_TEE, Terms
from attest.policy.carry_relay import NAME_LISTS, RELAY_RESTRICTIONS, common, stated, strictest_rule
from attest.policy.model import NEEDS_TPM, Grant
from attest.policy.relaying import rules_of
from attest.tees import TEES, tee_named
from attest.tpm.structures import PCR_COUNT

_SWITCHES = ("tpm", "paired", "secure_boot", "job")
_LISTS = ("ppids", "hosts")
_TIMES = ("renew", "lifetime", "tcb_grace")
_PLAIN = (*_SWITCHES, *_LISTS, *_TIMES, "steady_pcrs", "max_leases", "expires", "mrsigner")
_DEFAULT = Grant(agent="")

# By their keys in a policy. One PCR is `pcrs.N`, and `mrsigner` brings `product` and `min_svn`.
# Another TEE's own keys are restrictions too, and `terms` stands for all of them.
RESTRICTIONS = (*_PLAIN, "pcrs", *RELAY_RESTRICTIONS, "terms")


def read_restrictions(words: Iterable[str]) -> set[str]:
    """Names of restrictions as a user typed them, where `all` stands for every one."""
    names = {word.strip().lower().replace("-", "_") for word in words}
    known = {*RESTRICTIONS, *(f"pcrs.{index}" for index in range(PCR_COUNT)), "all"}
    known |= {
        key for name, tee in TEES.items() if name != DEFAULT_TEE for key in tee.verifier.policy_keys
    }
    if unknown := sorted(names - known):
        raise BadInput(
            f"{shown(unknown[0])} is no restriction that is carried over.",
            f"Write all, pcrs.N, a key of a VM's grant, or some of: {', '.join(RESTRICTIONS)}.",
        )
    return set(RESTRICTIONS) if "all" in names else names


def stated_by(grant: Grant) -> set[str]:
    """The restrictions for which the grant has a value of its own, and not the default."""
    rules = grant.relay.values()
    return {
        *(key for key in _PLAIN if getattr(grant, key) != getattr(_DEFAULT, key)),
        *(f"pcrs.{index}" for index in grant.pcrs),
        *(key for key in RELAY_RESTRICTIONS for rule in rules if _states(rule, key)),
    }


def carry_over(
    grant: Grant, earlier: Sequence[Grant], overridden: Collection[str], at: datetime
) -> tuple[Grant, list[str]]:
    """The grant under the restrictions of `earlier`, but for `overridden`, and those it gained.

    Raises Refused if nothing could run under the result, so that the owner has to choose.
    """
    every, same_tee = [grant, *earlier], [old for old in earlier if old.tee == grant.tee]
    steady = {index for old in earlier for index in old.steady_pcrs} - {*grant.steady_pcrs}
    strictest: dict[str, Any] = {
        **{key: any(stated(every, key)) for key in _SWITCHES},
        "ppids": common(stated([grant, *same_tee], "ppids")),
        "hosts": common(stated(every, "hosts")),
        **{key: min(getattr(grant, key), *_shortened(earlier, key)) for key in _TIMES},
        "steady_pcrs": (*grant.steady_pcrs, *sorted(steady)),
        "max_leases": min(stated(every, "max_leases"), default=None),
        "expires": min(stated([grant, *_not_renewed(earlier, at)], "expires"), default=None),
        "pcrs": _pcrs(grant, earlier, overridden),
        **({} if "mrsigner" in overridden else _signer(grant, same_tee)),
    }
    changes = {
        key: value
        for key, value in strictest.items()
        if key not in overridden and value != getattr(grant, key)
    }
    relay = {
        name: strictest_rule(rule, rules_of(earlier, name), overridden)
        for name, rule in grant.relay.items()
    }
    terms = carry_terms(grant.tee, grant.terms, earlier, overridden)
    result = replace(grant, **changes, relay=relay, terms=terms)
    lowered = [
        key
        for key in RELAY_RESTRICTIONS
        if any(getattr(relay[name], key) != getattr(grant.relay[name], key) for name in relay)
    ]
    carried = [*changes, *lowered, *(key for key in terms if terms[key] != grant.terms.get(key))]
    _require_usable(result, carried, at)
    return result, carried


def _states(rule: object, key: str) -> bool:
    return bool(getattr(rule, key)) if key == "approve" else getattr(rule, key) is not None


def _shortened(earlier: Sequence[Grant], key: str) -> list[float]:
    """A time that was left at its default is no restriction."""
    default = getattr(_DEFAULT, key)
    return [float("inf"), *(value for value in stated(earlier, key) if value < default)]


def _not_renewed(earlier: Sequence[Grant], at: datetime) -> list[Grant]:
    """All but the expired grants whose secrets the owner has since granted again."""
    live = [old for old in earlier if old.expires is None or at < old.expires]
    granted = {name for old in live for name in old.secrets}
    return [*live, *(old for old in earlier if not (live and granted.issuperset(old.secrets)))]


def _pcrs(
    grant: Grant, earlier: Sequence[Grant], overridden: Collection[str]
) -> dict[int, tuple[str, ...]]:
    pcrs = dict(grant.pcrs)
    for old in earlier:
        for index, values in old.pcrs.items():
            if f"pcrs.{index}" not in overridden:
                pcrs[index] = common([pcrs.get(index, values), values]) or ()
    return pcrs


def _signer(grant: Grant, earlier: Sequence[Grant]) -> dict[str, object]:
    """Beside measurements, a signer is a restriction. By itself, it only names other code."""
    signed = [old for old in earlier if old.mrsigner and old.measurements is not None]
    if not signed:
        return {}
    signed += [grant] if grant.mrsigner else []
    (mrsigner, product), *others = {(each.mrsigner, each.product) for each in signed}
    if others:
        raise _conflict("they name different signers", "mrsigner")
    return {"mrsigner": mrsigner, "product": product, "min_svn": max(stated(signed, "min_svn"))}


def carry_terms(
    tee: str, own: Terms, earlier: Sequence[Grant], overridden: Collection[str]
) -> dict[str, Any]:
    """A grant's own keys for its TEE, with those of `earlier` that are not `overridden`.

    A VM's firmware and image are the grant's own, or else the latest grant's. For any other key,
    only the TEE knows which of two values is stricter.
    """
    verifier, terms = tee_named(tee).verifier, dict(own)
    same_tee = [old.terms for old in earlier if old.tee == tee]
    same_vendor = [
        old.terms for old in earlier if tee_named(old.tee).verifier.vendor == verifier.vendor
    ]
    comparable = [old for old in same_vendor if verifier.overlap(own, old)]
    for key in () if "terms" in overridden else verifier.policy_keys:
        if key in overridden:
            continue
        if key in verifier.boot_keys:
            if values := [each[key] for each in (*same_tee, own) if key in each]:
                terms[key] = values[-1]
        elif values := [each[key] for each in (own, *comparable) if key in each]:
            terms[key] = verifier.strictest(key, values)
            if terms[key] is None:
                raise _conflict(f"they differ in `{key}`", key)
    return terms


def _require_usable(grant: Grant, carried: Collection[str], at: datetime) -> None:
    if "expires" in carried and grant.expires and grant.expires <= at:
        raise _conflict(f"one expired at {grant.expires:%Y-%m-%d %H:%M:%S} UTC", "expires")
    for key in _LISTS:
        if key in carried and not getattr(grant, key):
            raise _conflict(f"they have no {key} in common", key)
    for key in NAME_LISTS:
        if key in carried and () in stated([*grant.relay.values()], key):
            raise _conflict(f"they have no {key} in common", key)
    if "pcrs" in carried and not all(grant.pcrs.values()):
        raise _conflict("they have no value of one PCR in common", "pcrs")
    if "lifetime" in carried and grant.lifetime <= grant.renew:
        raise _conflict(f"a lease would lapse after {grant.lifetime:g} s, unrenewed", "lifetime")
    if not grant.tpm and (needy := [key for key in NEEDS_TPM if key in carried]):
        raise _conflict("they set conditions that need a TPM", ",".join(needy))


def _conflict(why: str, keys: str) -> Refused:
    return Refused(
        "restrictions-conflict",
        f"Nothing could run under the restrictions of the agent's earlier grants: {why}.",
        f"Give `{keys}` a value of its own, or go without it by adding --drop {keys}.",
    )
