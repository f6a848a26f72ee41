"""SGX quotes from the simulated platform that this host was given when it enrolled."""

from typing import TYPE_CHECKING, Any

from attest.errors import Refused
from enclave.host.identity import ENROL_REMEDY, Enrolment
from enclave.host.quotes import Evidence, QuoteSource, Subject

if TYPE_CHECKING:
    from sim.sgx.platform import Platform


class SimulatedSgx(QuoteSource):
    """Signs real DCAP quotes, under a root that only a simulated broker trusts."""

    _platform: "Platform | None" = None

    def __init__(self, enrolment: Enrolment) -> None:
        super().__init__(enrolment)
        if not self.record.platform:
            cause = "This host has not enrolled with the broker."
            raise Refused("host-not-enrolled", cause, ENROL_REMEDY)

    async def open(self) -> "Platform":
        """Load the platform, whose key signs the quotes."""
        from sim.sgx.platform import Platform

        self._platform = self._platform or Platform.from_json(self.record.platform or "")
        return self._platform

    async def quote(self, report_data: bytes, subject: Subject) -> Evidence:
        body: dict[str, Any] = {"mrenclave": bytes.fromhex(subject.measurement)}
        if subject.signer:
            body["mrsigner"] = bytes.fromhex(subject.signer)
            body |= {"isv_prod_id": subject.product, "isv_svn": subject.version}
        return {"quote": (await self.open()).quote(report_data=report_data, **body)}
