"""The relay's refusals as a run's denials. No I/O."""

import json

import msgspec

from enclave.config import BundleConfig
from enclave.events.masking import NameMasker
from enclave.events.report import Event


class _Denial(msgspec.Struct):
    """As attest.broker.runs.denials gives it. From a hardware broker there is only the code."""

    code: str
    secret: str = ""
    host: str = ""
    path: str = ""
    cause: str = ""
    remedy: str = ""
    key: str = ""  # a list in the relay's rule, and what would have to be in it
    item: str = ""


def relay_events(denials: object, config: BundleConfig, masker: NameMasker) -> list[Event]:
    """The recorder masks hosts and paths. The words that may quote them are masked here."""
    events = []
    for denial in msgspec.convert(denials, list[_Denial]):
        allow = _change(denial, config) if masker.words(denial.item) == denial.item else ""
        words = map(masker.words, (denial.cause, "" if allow else denial.remedy))
        reason = " ".join([f"the relay refused a call ({denial.code}).", *filter(None, words)])
        event = Event("relay", "broker", reason, denial.host, None, denial.path, denial.code, allow)
        events.append(event)
    return events


def _change(denial: _Denial, config: BundleConfig) -> str:
    listed = getattr(config.relays.get(denial.secret), denial.key, None)
    # If the manifest has the item, it was the owner who took it out of the policy.
    if not denial.item or not isinstance(listed, tuple) or denial.item in listed:
        return ""
    # JSON's strings are TOML's too.
    return (
        "[[secrets]]  # change the one that is there\n"
        f"name = {json.dumps(denial.secret)}\n"
        f"relay.{denial.key} = {json.dumps([*listed, denial.item])}"
    )
