"""The seam between a run and whatever signs its evidence on the host."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from enclave.host.identity import Enrolment, HostRecord

Evidence = dict[str, Any]  # the guest passes it on to the broker, as JSON


class Subject(NamedTuple):
    """The code that a quote is about. The runner fixes it, so the guest cannot choose."""

    measurement: str
    signer: str = ""  # in hex, like the measurement; empty for code that nobody signed
    product: int = 0
    version: int = 0


class QuoteSource(ABC):
    """Turns report data into evidence. All of a runner's runs for one broker share one.

    It is made before the launch, so it leaves slow imports, such as `cryptography`, to `open`.
    """

    def __init__(self, enrolment: Enrolment) -> None:
        """Raise `Refused` if this host has not enrolled what the source needs."""
        self.record = enrolment.load() or HostRecord(name="")

    @abstractmethod
    async def open(self) -> object:
        """Get ready to quote. Each run calls this while its guest boots."""

    @abstractmethod
    async def quote(self, report_data: bytes, subject: Subject) -> Evidence:
        """Signed evidence that binds `report_data`."""

    async def close(self) -> None:  # noqa: B027 (not every source holds anything)
        """Release what `open` took."""
