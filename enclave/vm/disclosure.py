"""What of a run's events and report may leave the VM. No I/O.

Under SGX the gateway is the host's, so the host reads every denial. Here it is not. The host learns
the names that the agent tried only if the manifest has the `audit_hook` exposure, and the words
that the guest says after the agent's start only with that or the `console` exposure.
"""

import re

from msgspec.structs import replace

from enclave.config import BundleConfig
from enclave.events import hook
from enclave.events.report import WITHHELD, Event, Report

DENIAL = "the VM withholds the rest, unless the manifest sets `audit_hook = true`"
WORDS = "The VM withholds the guest's words, because the console is sealed."
_CODE = re.compile("[a-z-]{0,32}")


class Disclosure:
    """Decided by the measured configuration alone."""

    def __init__(self, config: BundleConfig) -> None:
        self._names = hook.is_on(config)
        self.console = config.agent.console != "sealed"
        self._has_sealed = bool(config.sealed)
        self._rules = {(rule.host, rule.port) for rule in config.network}

    def event(self, event: Event) -> Event:
        """The event, or else only its kind and what the manifest spells out."""
        if self._names or (event.observer == "runner" and not (event.host or event.path)):
            return event
        host, port = event.host, event.port
        if (host, port) not in self._rules:
            host, port = host and WITHHELD, None
        path = event.path and WITHHELD
        return Event(event.kind, event.observer, DENIAL, host, port, path, _code(event.name))

    def report(self, report: Report, *, started: bool) -> Report:
        """`started` says whether the agent ran. Until then the VM has nothing of its making."""
        report = replace(report, denials=tuple(dict.fromkeys(map(self.event, report.denials))))
        if self._has_sealed and report.usage:  # these count its files, whose sizes are padded
            usage = replace(report.usage, peak_disk=0, peak_files=0, peak_open_files=None)
            report = replace(report, usage=usage)
        if self._names or self.console or not started:
            return report
        if trouble := report.closing_trouble:
            report = replace(
                report, reason=report.reason.replace(trouble, WORDS), closing_trouble=WORDS
            )
        if report.observer == "guest":
            report = replace(report, code=_code(report.code), reason=WORDS, remedy="")
        return report


def _code(text: str) -> str:
    return text if _CODE.fullmatch(text.replace("_", "-")) else ""
