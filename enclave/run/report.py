"""What the runner says about a run. It is the host's word: nothing here is signed."""

from typing import Literal

import msgspec

from enclave.jail.spec import Usage

FORMAT = 1

Outcome = Literal[
    "exited",  # the agent ended by itself, and `exit_code` is its own
    "interrupted",  # asked to stop; `exit_code` is still the agent's
    "time-limit",
    "memory-limit",
    "killed",
    "refused",
    "lease-lost",
    "not-started",
]

EXIT_CODES: dict[Outcome, int] = {
    "time-limit": 124,
    "not-started": 125,
    "refused": 126,
    "lease-lost": 126,
    "memory-limit": 137,
    "killed": 137,
}


class Step(msgspec.Struct, frozen=True):
    name: str
    seconds: float


class Ending(msgspec.Struct, frozen=True):
    """Why a run ended, when that was not the agent's own doing."""

    outcome: Outcome
    code: str
    reason: str
    remedy: str = ""


class Denial(msgspec.Struct, frozen=True):
    kind: str
    host: str
    port: int | None
    reason: str


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    outcome: Outcome
    exit_code: int
    code: str = ""
    reason: str = ""
    remedy: str = ""
    id: str | None = None
    agent: str | None = None
    measurement: str | None = None
    backend: str | None = None
    simulated: bool | None = None
    protection: str | None = None
    lease: str | None = None
    secrets_released: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    denials: tuple[Denial, ...] = ()
    enforcement: dict[str, str] = {}
    usage: Usage | None = None
    gramine_log: str = ""  # what Gramine itself said, apart from the agent's stderr

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class Result(msgspec.Struct, frozen=True):
    """The report, and whatever output was not sent to a file of the caller's."""

    report: Report
    stdout: bytes
    stderr: bytes
    truncated: bool  # there was more than `console.MAX_CAPTURED_BYTES` of either

    @property
    def exit_code(self) -> int:
        return self.report.exit_code
