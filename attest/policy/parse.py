"""From a policy's text to its grants, with every mistake reported at once."""

from pathlib import Path
from typing import Any

from attest.base.documents import Place, parse_toml, shown
from attest.base.files import read_limited
from attest.base.inputs import decode_text
from attest.base.net.relay_keys import relay_rule
from attest.errors import BadInput
from attest.policy.keys import GRANT, POLICY
from attest.policy.model import FORMAT, NEEDS_TPM, Grant, Policy
from attest.policy.relaying import check_none_exposed

MAX_POLICY_BYTES = 1024 * 1024
_RENEWALS_PER_LIFETIME = 5
_SHORTEST_RENEWAL = 0.05
_SIGNER_KEYS = ("mrsigner", "product", "min_svn")


def load_policy_text(path: Path) -> str:
    """The text of a policy file that has no mistake."""
    data = read_limited(path, MAX_POLICY_BYTES, "the policy")
    _parse(data, path)
    return (decode_text(data) or "").replace("\r\n", "\n").replace("\r", "\n")


def parse_policy(text: str) -> Policy:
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
    top.raise_faults()
    return policy


def _grant(fields: dict[str, Any]) -> Grant:
    relay = {name: relay_rule(table) for name, table in fields.get("relay", {}).items()}
    return Grant(**{**fields, "relay": relay})


def _settled(table: dict[str, Any], place: Place) -> dict[str, Any]:
    """Note the faults that span keys, and derive one lease time from the other."""
    fields = {key: value for key, value in table.items() if value is not None}
    typed = {key for key in table if key in fields or (place / key).faulty}
    if not typed & {"measurements", *_SIGNER_KEYS}:
        (place / "measurements").fault("No code is named.", "Give measurements, or a mrsigner.")
    if typed & {*_SIGNER_KEYS} and not typed >= {*_SIGNER_KEYS}:
        (place / "mrsigner").fault("mrsigner, product and min_svn go together.", "Give all three.")
    for name in fields.get("relay", {}).keys() - {*fields.get("secrets", ())}:
        (place / "relay" / name).fault("The grant gives no such secret.", "List it in `secrets`.")
    for key in NEEDS_TPM:
        if fields.get("tpm") is False and fields.get(key, False) is not False:
            (place / key).fault("This needs a TPM.", "Remove it, or remove tpm = false.")
    if "renew" in fields or "lifetime" in fields:
        renew = fields.get("renew") or fields["lifetime"] / _RENEWALS_PER_LIFETIME
        fields = {"renew": renew, "lifetime": renew * _RENEWALS_PER_LIFETIME} | fields
        if renew < _SHORTEST_RENEWAL:
            (place / "renew").fault("Renewals would come too often.", "Use 50ms or more.")
        if fields["lifetime"] <= renew:
            (place / "lifetime").fault("A lease would lapse unrenewed.", "Make it exceed renew.")
    return fields
