"""TCB statuses: how a vendor rates a platform's firmware. Every TEE uses Intel's names."""

from collections.abc import Collection, Iterable

from attest.errors import BadInput, Refused

# All but Revoked, which no setting accepts.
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

_SPELLINGS = {status.lower(): (status,) for status in ANY_TCB} | {"any": ANY_TCB}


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
    if status not in ANY_TCB or status not in set(accepted):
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
