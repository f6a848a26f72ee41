"""The relay's refusals as a run's denials. No I/O."""

import json

import msgspec

from enclave.config import BundleConfig
from enclave.events.masking import NameMasker
from enclave.events.report import Event


class _Denial(msgspec.Struct):
    """As attest.broker.runs.denials gives it. Hardware gives the code, and at most a host."""

    code: str
    secret: str = ""
    host: str = ""
    path: str = ""
    cause: str = ""
    remedy: str = ""
    key: str = ""  # a list in the relay's rule, and what would have to be in it
    item: str = ""


def relay_events(reply: object, config: BundleConfig, masker: NameMasker) -> list[Event]:
    """The recorder masks hosts and paths. The words that may quote them are masked here."""
    denials = msgspec.convert(reply, list[_Denial])
    # One list for all that would change it, so that a run's suggestions fit together.
    wanted: dict[tuple[str, str], list[str]] = {}
    for denial in denials:
        if _would_help(denial, config) and masker.words(denial.item) == denial.item:
            wanted.setdefault((denial.secret, denial.key), []).append(denial.item)
    events = []
    for denial in denials:
        items = wanted.get((denial.secret, denial.key), [])
        allow = _change(denial, config, items) if denial.item in items else ""
        words = map(masker.words, (denial.cause, "" if allow else denial.remedy))
        reason = " ".join([f"the relay refused a call ({denial.code}).", *filter(None, words)])
        event = Event("relay", "broker", reason, denial.host, None, denial.path, denial.code, allow)
        events.append(event)
    return events


def _would_help(denial: _Denial, config: BundleConfig) -> bool:
    """If the manifest has the item, it was the owner who took it out of the policy."""
    listed = getattr(config.relays.get(denial.secret), denial.key, None)
    return bool(denial.item) and isinstance(listed, tuple) and denial.item not in listed


def _change(denial: _Denial, config: BundleConfig, items: list[str]) -> str:
    """JSON's strings are TOML's too."""
    listed = getattr(config.relays[denial.secret], denial.key)
    return (
        "[[secrets]]  # change the one that is there\n"
        f"name = {json.dumps(denial.secret)}\n"
        f"relay.{denial.key} = {json.dumps([*dict.fromkeys([*listed, *items])])}"
    )
