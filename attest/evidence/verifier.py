"""The seam between a kind of TEE and all the rest: evidence in, `Claims` out.

A new TEE is a folder with a `Verifier` and a `CollateralSource`, and a row in `attest.tees`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Protocol, Self, final

import msgspec
from msgspec import UNSET, UnsetType

from attest.base.documents import Key, Shape
from attest.errors import BadInput, Problem, Refused
from attest.evidence.runner import RunnerClaims
from attest.evidence.shapes import PPID

# Every name in the stored and wire formats that does not say its TEE means this one.
DEFAULT_TEE = "sgx"

# How a vendor rates firmware, in Intel's names for every TEE. No setting accepts Revoked.
ANY_TCB = (
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
)
DEFAULT_TCB = ("UpToDate",)
# The status of every platform whose vendor publishes no ratings. A grant sets minimums instead.
NOT_RATED = "NotRated"

_SPELLINGS = {status.lower(): (status,) for status in ANY_TCB} | {"any": ANY_TCB}

Terms = Mapping[str, Any]  # the values that a grant gives to one TEE's own keys
OwnClaims = Mapping[str, Any]  # what only one TEE can say; leases store these as JSON


def tee_suffix(tee: str) -> str:
    """What is added to a cookie or a stored name to keep one TEE's apart from another's."""
    return "" if tee == DEFAULT_TEE else f"@{tee}"


def platform_name(ppid: str | None, tee: str) -> str:
    """What the owner confirms. A chip that is trusted for one TEE need not be for another."""
    return f"{ppid}{tee_suffix(tee)}"


def stored_tee(tee: str) -> str | UnsetType:
    """The value of a stored `tee` field, which is left out for the default."""
    return UNSET if tee == DEFAULT_TEE else tee


class TcbRefused(Refused):
    """The quote is authentic, but its platform's status is not among those accepted."""

    def __init__(self, tcb_status: str, advisory_ids: tuple[str, ...]) -> None:
        advisories = ", ".join(advisory_ids) or "none"
        super().__init__(
            "tcb-status",
            f"The platform's TCB status is {tcb_status}, which is not accepted "
            f"(advisories: {advisories}).",
            f"Update the platform, or weigh the advisories and add {tcb_status} to accept_tcb.",
        )
        self.tcb_status = tcb_status
        self.advisory_ids = advisory_ids


def require_tcb(status: str, advisory_ids: tuple[str, ...], accepted: Collection[str]) -> None:
    """Raise TcbRefused unless the status is accepted. Revoked never is."""
    # As a set, so that a lone string cannot match by substring.
    if status != NOT_RATED and (status not in ANY_TCB or status not in set(accepted)):
        raise TcbRefused(status, advisory_ids)


def parse_tcb_statuses(words: Iterable[str]) -> tuple[str, ...]:
    """Statuses as a user typed them, in any case; `any` stands for all but Revoked."""
    statuses: list[str] = []
    for word in words:
        spelling = word.strip().lower().replace("_", "").replace("-", "")
        if spelling not in _SPELLINGS:
            problem = "can never be accepted" if spelling == "revoked" else "is not a TCB status"
            raise BadInput(f"{word!r} {problem}.", f"Write any, or some of: {', '.join(ANY_TCB)}.")
        statuses += _SPELLINGS[spelling]
    return tuple(dict.fromkeys(statuses))


class Claims(msgspec.Struct, frozen=True, kw_only=True):
    """What authentic evidence shows."""

    measurement: str  # the SHA-256 by which grants, jobs and revocations name the agent's code
    report_data: bytes  # the workload chose these
    ppid: str  # hex digits that name the chip, which its owner confirms or revokes
    tcb_status: str  # one of ANY_TCB, or NOT_RATED
    advisories: tuple[str, ...] = ()
    # In a VM, the digests of what booted. `measurement` means nothing unless these are known.
    boot: Mapping[str, str] = {}
    runner: RunnerClaims | None = None  # in a VM, what its runner added to the report data
    own: OwnClaims
    report: msgspec.Struct  # all that was verified, in the TEE's own words, for auditors

    def require_guest(self) -> None:
        """In a VM a clean room's evidence shows its caller's measurement too. Refuse it."""
        if self.runner and self.runner.room:
            raise Refused("binding-mismatch", "The evidence is a clean room's, which has no lease.")


class Unverified(Protocol):
    """What evidence says before it is checked. Anyone can write this."""

    @property
    def family(self) -> object:
        """Names, in messages, the platforms that share its collateral."""

    @property
    def platform_digest(self) -> bytes:
        """The same for all evidence that differs only in its workload and its signature."""

    @property
    def certified(self) -> datetime:
        """When its platform's certificate was issued."""


class VendorCollateral(Hashable, Protocol):
    """What a vendor publishes about its platforms: a frozen `msgspec.Struct`."""

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        """Read what `to_json` wrote."""

    def to_json(self) -> bytes:
        """The form in which a broker keeps it for a run's receipt."""


class CollateralSource(Protocol):
    """Supplies one TEE's collateral. Each `quote` is what its verifier's `parse` returned."""

    async def get(self, quote: Any, at: datetime) -> VendorCollateral:
        """Current collateral. Raises Refused if there is none, or Unavailable in an outage."""

    def at_hand(self, quote: Any, at: datetime) -> VendorCollateral | None:
        """What `get` would return, if that takes no I/O."""

    def former(self, quote: Any) -> Iterable[tuple[datetime, VendorCollateral]]:
        """Earlier editions with other ratings, each with the time at which it was replaced."""

    async def refresh(self, at: datetime) -> list[Problem]:
        """Fetch what is due, and return what failed. A broker calls this every minute."""

    def reloaded(self) -> Self:
        """A source that sees what other processes have stored since."""


class Finding(msgspec.Struct, frozen=True):
    """The outcome of one rule of a grant."""

    rule: str
    passed: bool
    detail: str
    code: str  # of the refusal, if this rule is the one that fails
    remedy: str


class CodeMatch(NamedTuple):
    """Whether evidence shows the code that a TEE's `code_keys` name, and both sides in words."""

    passed: bool
    allowed: str
    seen: str


class Verifier(ABC):
    """Judges one TEE's evidence under one root, and owns that TEE's policy keys. No I/O."""

    vendor: ClassVar[str]  # its name, for messages
    vendor_root: ClassVar[bytes]  # what a broker for hardware trusts
    collateral_type: ClassVar[type[VendorCollateral]]
    measurement_name: ClassVar[str] = "sha256"  # of the digest, in a receipt's subject
    policy_keys: ClassVar[Mapping[str, Key]] = {}  # their values must be JSON's and TOML's
    # Those of them that together name code, and so can take the place of `measurements`.
    code_keys: ClassVar[tuple[str, ...]] = ()
    required_keys: ClassVar[tuple[tuple[str, ...], ...]] = ()  # a grant sets one of each group
    # In a VM, those that name its firmware and image. A new grant's values replace older ones.
    boot_keys: ClassVar[tuple[str, ...]] = ()
    platform_shape: ClassVar[Shape] = PPID  # of the names in a grant's `ppids`
    rates_tcb: ClassVar[bool] = True  # or else every status is NOT_RATED

    def __init__(self, root: bytes) -> None:
        self.root = root

    @classmethod
    def image_keys(cls) -> tuple[tuple[str, ...], ...]:
        """What a grant must pin of a VM's firmware and image, and so what any checker must."""
        return tuple(keys for keys in cls.required_keys if keys[0] in cls.boot_keys)

    @classmethod
    def is_one_machine(cls, ppid: str) -> bool:
        """Whether no two machines have this name as their platform."""
        return True

    @final
    def verify(self, evidence: bytes, report_data: bytes, collateral: Any, at: datetime) -> Claims:
        """What the evidence proves as of `at`. Raises Refused unless it covers `report_data`."""
        claims = self._appraise(evidence, collateral, at)
        if claims.report_data != (
            claims.runner.bind(report_data) if claims.runner else report_data
        ):
            raise Refused(
                "binding-mismatch",
                "The quote does not cover this nonce, key and additional evidence.",
                "It was replayed, or one of them was changed on the way.",
            )
        return claims

    @final
    def rate(self, evidence: bytes, collateral: Any, at: datetime) -> tuple[str, tuple[str, ...]]:
        """The TCB status and advisories alone, for evidence that `verify` once accepted."""
        claims = self._appraise(evidence, collateral, at)
        return claims.tcb_status, claims.advisories

    @abstractmethod
    def parse(self, evidence: bytes) -> Unverified:
        """Read enough to find the evidence's collateral, or raise Refused."""

    @abstractmethod
    def _appraise(self, evidence: bytes, collateral: Any, at: datetime) -> Claims:
        """Raise Refused unless it leads to `root`, is unrevoked, and is of no debug workload.

        A poor TCB status is no refusal here, since each grant accepts its own.
        """

    @final
    @classmethod
    def lacking(cls, keys: Collection[str]) -> list[tuple[str, ...]]:
        """The groups of `required_keys` of which a grant with these keys sets none."""
        return [group for group in cls.required_keys if not any(key in keys for key in group)]

    @classmethod
    def overlap(cls, terms: Terms, others: Terms) -> bool:
        """Whether two grants can be for the same platforms, so that their terms are comparable."""
        return True

    @classmethod
    def strictest(cls, key: str, values: Sequence[Any]) -> Any:
        """The value of a key that is as strict as each of these, or None if there is none."""
        return values[0] if all(value == values[0] for value in values) else None

    @classmethod
    def match_code(cls, terms: Terms, claims: OwnClaims) -> CodeMatch:
        """Apply the `code_keys`, of which a grant has set at least one."""
        return CodeMatch(False, "no code", "unknown")

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        """Apply one of the other `policy_keys`. A key that has no rule denies."""
        return Finding(key, False, f"This TEE has no rule for `{key}`.", "unknown-key", "")
