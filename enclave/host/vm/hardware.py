"""What is the same for every kind of confidential VM: one bundle, and the runner's own claims."""

import asyncio
import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from attest.errors import Refused, Unavailable
from attest.evidence.runner import RunnerClaims
from attest.wire.encoding import canonical_json
from enclave.host.quotes import Evidence, QuoteSource, Subject

NEW_VM = "A VM serves one bundle. Boot a new one."


class Hardware(QuoteSource):
    """Gives no evidence until `fix_bundle` has passed, and then only evidence of that bundle."""

    tee: str  # its name at the broker
    vek: bytes = (
        b""  # on SEV-SNP, the chip's certificate if the host sent one; the broker checks it
    )
    service_key: Mapping[str, str] | None = None  # the runner's TLS key, as a public JWK

    def __init__(self) -> None:
        """A VM has no enrolment."""
        self._bundle: bytes | None = None
        self._has_tried = False

    def uncertified_report(self) -> bytes:
        """An SEV-SNP report that binds nothing, if the host has to fetch its certificate."""
        return b""

    def fix_bundle(self, digest: bytes) -> None:
        """Tie this VM to one bundle for good, or raise. Call it before the bundle is parsed."""
        if self._has_tried:
            raise Refused("bundle-not-measured", "This VM has been given a bundle already.", NEW_VM)
        self._has_tried = True
        with device_errors():
            self._fix(digest)
        self._bundle = digest

    async def open(self) -> None:
        """The devices are open already."""

    async def quote(self, report_data: bytes, subject: Subject) -> Evidence:
        """Any subject but the bundle is one of its clean rooms, which the evidence then names."""
        if self._bundle is None:
            raise Refused("bundle-not-measured", "This VM has fixed no bundle.", NEW_VM)
        key = self.service_key and hashlib.sha256(canonical_json(dict(self.service_key)))
        runner = RunnerClaims(
            service_key=key.hexdigest() if key else "",
            room="" if subject.measurement == self._bundle.hex() else subject.measurement,
        )
        with device_errors():
            endorsements = await self._endorsements()
            signed = await asyncio.to_thread(self._sign, runner.bind(report_data), self._bundle)
        return {"quote": msgspec.json.encode({"runner": runner, **endorsements, **signed})}

    @abstractmethod
    def _fix(self, digest: bytes) -> None:
        """Raise unless the hardware's evidence names this bundle from now on, and no other."""

    @abstractmethod
    def _sign(self, report_data: bytes, bundle: bytes) -> Evidence:
        """Members of the TEE's message in `attest.evidence.vm`. It blocks."""

    async def _endorsements(self) -> Evidence:
        """The message's other members, which come from a service."""
        return {}


@contextmanager
def device_errors() -> Iterator[None]:
    """The host can make any of these devices fail, and that is an outage."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The VM's hardware gave no evidence: {error.strerror or type(error).__name__}.",
            "Check that it is a confidential VM, and on TDX that the host's quote service runs.",
        ) from None
