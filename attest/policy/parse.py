"""From a policy's text to its grants, with every mistake reported at once."""

from pathlib import Path
from typing import Any

from attest.base.documents import Place, parse_toml, shown
from attest.base.files import read_text
from attest.base.net.credential_keys import settle_kind
from attest.base.net.relay_keys import relay_rule
from attest.base.net.service_keys import MAX_NAMES
from attest.errors import BadInput
from attest.evidence.verifier import DEFAULT_TEE
from attest.policy.keys import GRANT, POLICY
from attest.policy.model import FORMAT, NEEDS_TPM, Grant, Policy
from attest.policy.relaying import check_none_exposed
from attest.policy.services import check_names
from attest.tees import TEES

MAX_POLICY_BYTES = 1024 * 1024
_RENEWALS_PER_LIFETIME = 5
_SHORTEST_RENEWAL = 0.05


def load_policy_text(path: Path) -> str:
    """The text of a policy file that has no mistake."""
    text = read_text(path, MAX_POLICY_BYTES, "the policy")
    _parse(text.encode(), path)
    return text


def parse_policy(text: str) -> Policy:
    """Read a policy, or raise BadInput with all of its mistakes."""
    data = text.encode(errors="replace")
    if len(data) > MAX_POLICY_BYTES:
        raise BadInput(
            f"The policy is larger than {MAX_POLICY_BYTES:,} bytes, the limit.",
            "Remove the grants that are no longer in use.",
        )
    return _parse(data, "policy")


def read_grant(table: dict[str, Any]) -> Grant:
    """Read one [[grant]] table that is in no file."""
    place = Place("grant")
    fields = _settled(GRANT.read(table, place), place)
    place.raise_faults()
    return _grant(fields)


def _parse(data: bytes, source: Path | str) -> Policy:
    document = parse_toml(data, source)
    # Required, which also stops an empty file from withdrawing every grant.
    if "format" not in document:
        raise BadInput(f"{source} has no format.", f"Start it with the line: format = {FORMAT}")
    if document["format"] != FORMAT:
        raise BadInput(
            f"{source} has format {shown(document['format'])}; this release reads {FORMAT}.",
            f"Write format = {FORMAT}, or upgrade enclave-runner if a newer release wrote it.",
        )
    top = Place(source)
    tables = POLICY.read(document, top)["grant"]
    grants = [_settled(table, top / "grant" / index) for index, table in enumerate(tables)]
    top.raise_faults()
    policy = Policy(tuple(map(_grant, grants)))
    check_none_exposed(policy.grants, top / "grant")
    check_names(policy.grants, top / "grant")
    top.raise_faults()
    return policy


def _grant(fields: dict[str, Any]) -> Grant:
    relay = {name: relay_rule(table) for name, table in fields.get("relay", {}).items()}
    own = {} if fields["tee"] == DEFAULT_TEE else TEES[fields["tee"]].verifier.policy_keys
    terms = {key: fields.pop(key) for key in own if key in fields}
    return Grant(**{**fields, "relay": relay, "terms": terms})


def _settled(table: dict[str, Any], place: Place) -> dict[str, Any]:
    """Note the faults that span keys, and derive one lease time from the other."""
    fields = {key: value for key, value in table.items() if value is not None}
    typed = {key for key in table if key in fields or (place / key).faulty}
    if "tee" in fields:
        verifier = TEES[fields["tee"]].verifier
        _check_code(verifier.code_keys, typed, place)
        for key, *others in verifier.lacking(typed):
            instead = "".join(f" Or give {other}." for other in others)
            (place / key).fault("This is missing.", verifier.policy_keys[key].description + instead)
    for name, relay in fields.get("relay", {}).items():
        settle_kind(relay, place / "relay" / name)
    for name in fields.get("relay", {}).keys() - {*fields.get("secrets", ())}:
        (place / "relay" / name).fault("The grant gives no such secret.", "List it in `secrets`.")
    for key in NEEDS_TPM:
        if fields.get("tpm") is False and fields.get(key, False) is not False:
            (place / key).fault("This needs a TPM.", "Remove it, or remove tpm = false.")
    _check_service(fields, place)
    if "renew" in fields or "lifetime" in fields:
        renew = fields.get("renew") or fields["lifetime"] / _RENEWALS_PER_LIFETIME
        fields = {"renew": renew, "lifetime": renew * _RENEWALS_PER_LIFETIME} | fields
        if renew < _SHORTEST_RENEWAL:
            (place / "renew").fault("Renewals would come too often.", "Use 50ms or more.")
        if fields["lifetime"] <= renew:
            (place / "lifetime").fault("A lease would lapse unrenewed.", "Make it exceed renew.")
    return fields


def _check_service(fields: dict[str, Any], place: Place) -> None:
    if (count := len(fields.get("names", ()))) > MAX_NAMES:
        (place / "names").fault(f"This has {count:,} entries.", f"The limit is {MAX_NAMES}.")


def _check_code(code_keys: tuple[str, ...], typed: set[str], place: Place) -> None:
    if typed.isdisjoint({"measurements", *code_keys}):
        other = f", or a {code_keys[0]}" if code_keys else ""
        (place / "measurements").fault("No code is named.", f"Give measurements{other}.")
    if not (typed.isdisjoint(code_keys) or typed.issuperset(code_keys)):
        listed = f"{', '.join(code_keys[:-1])} and {code_keys[-1]}"
        (place / code_keys[0]).fault(f"{listed} go together.", "Give all of them.")
