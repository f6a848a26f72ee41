"""How a verdict on a processor's evidence is printed, for people or as JSON."""

import argparse
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from attest.errors import Problem, Refused
from attest.sgx import TcbRefused
from enclave.cli.main import REFUSED, UNUSABLE_INPUT
from enclave.cli.output import say, show, show_json
from enclave.cli.verify.common import tcb_remedy


class Verdict(NamedTuple):
    """What was judged. Each method prints the outcome, and returns the exit code."""

    noun: str
    vendor: str
    simulated: bool
    at: datetime
    fields: Mapping[str, object]  # shown even if it is refused, as mere claims

    def accept(self, arguments: argparse.Namespace, remark: str = "") -> int:
        root = f"{self.vendor}'s root"
        under = f"a SIMULATED root, not {self.vendor}'s" if self.simulated else root
        reason = f"The {self.noun} is authentic under {under}. {remark}".strip()
        if arguments.json:
            self._show_json({"ok": True, "reason": reason}, verified=True)
        else:
            self._show_fields(f"OK. {reason}")
        return 0

    def refuse(
        self, arguments: argparse.Namespace, problem: Problem, accepted_tcb: Sequence[str] = ()
    ) -> int:
        remedy, code = problem.remedy, problem.code if isinstance(problem, Refused) else None
        if isinstance(problem, TcbRefused):
            remedy = tcb_remedy(problem, accepted_tcb)
        elif code == "collateral-expired":
            remedy += f" To judge an old {self.noun} as of its day, pass --at."
        authentic = isinstance(problem, TcbRefused)
        if arguments.json:
            words = {"reason": problem.cause, "remedy": remedy} | ({"code": code} if code else {})
            self._show_json({"ok": False, **words}, verified=authentic)
        else:
            say(f"enclave: {'refused: ' if code else ''}{problem.cause}\n{remedy}".strip())
            unverified = f"UNVERIFIED. The {self.noun} only claims:"
            self._show_fields("Authentic, but not accepted:" if authentic else unverified)
        return REFUSED if code else UNUSABLE_INPUT

    def _show_json(self, verdict: dict[str, object], *, verified: bool) -> None:
        labels = {"verified": verified, "simulated": self.simulated, "at": self.at.isoformat()}
        show_json({**verdict, **labels, **self.fields})

    def _show_fields(self, heading: str) -> None:
        show(heading)
        width = max(map(len, self.fields)) + 2
        for name, value in self.fields.items():
            for number, line in enumerate(_lines(value)):
                show(f"  {'' if number else name:<{width}}{line}")
        if self.simulated:
            show(
                f"SIMULATED: the root given is not {self.vendor}'s, so this says nothing about "
                "any hardware."
            )


def _lines(value: object) -> list[str]:
    if isinstance(value, Mapping):
        parts = [f"{name} {line}" for name, each in value.items() for line in _lines(each)]
        is_short = all(isinstance(each, int) for each in value.values())
        return [", ".join(parts)] if is_short else parts
    if isinstance(value, tuple):
        return [line for each in value for line in _lines(each)] or ["none"]
    if isinstance(value, bool):
        return [str(value).lower()]
    # Text is the evidence's own, and may not start a line.
    return [] if value is None else [" ".join(str(value).splitlines())]
