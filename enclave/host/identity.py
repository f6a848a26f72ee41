"""What this host keeps from enrolling with a broker, and the quotes that it can then give.

The TPM's and the platform's modules bring in `cryptography`. They are imported by `prepare`, so
that a first run pays for that while its guest boots, and not before.
"""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from attest.base.files import read_limited, write_whole
from attest.errors import BadInput, Refused, Unavailable
from attest.identity import BrokerIdentity
from enclave.base.home import make_private
from enclave.base.leftovers import temporary_folder
from enclave.host.tpm.batching import QuoteBatcher

if TYPE_CHECKING:
    from enclave.host.tpm.quoting import TpmQuoter
    from sim.sgx.platform import Platform
    from sim.tpm.software import SoftwareTpm

FORMAT = 1
MAX_RECORD_BYTES = 256 * 1024
ENROL_REMEDY = "On this host, run `enclave enrol --broker URL --token FILE`."


class HostRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    platform: str | None = None  # a simulated SGX platform, as JSON
    ak_handle: int | None = None  # None if no TPM was enrolled
    tcti: str | None = None  # None for the software TPM kept beside this record


class Enrolment:
    """The folder for one broker."""

    def __init__(self, home: Path, broker: BrokerIdentity) -> None:
        self.folder = home / "enrolments" / broker.fingerprint[:32]
        self.tpm_state = self.folder / "swtpm"
        self._record = self.folder / "host.json"

    def load(self) -> HostRecord | None:
        if not self._record.exists():
            return None
        text = read_limited(self._record, MAX_RECORD_BYTES, "this host's enrolment")
        try:
            if msgspec.json.decode(text, type=dict).get("format") != FORMAT:
                raise BadInput(f"{self._record} has a newer format.", "Upgrade enclave-runner.")
            return msgspec.json.decode(text, type=HostRecord)
        except msgspec.MsgspecError as error:
            raise BadInput(f"{self._record} is damaged: {error}.", ENROL_REMEDY) from None

    def save(self, record: HostRecord) -> None:
        make_private(self.folder)
        write_whole(self._record, msgspec.json.encode(record), 0o600)


class Host:
    """This host's TPM and simulated platform, as one broker knows them. No jail holds either."""

    def __init__(self, enrolment: Enrolment) -> None:
        self._enrolment = enrolment
        self._record = HostRecord(name="")
        self._platform: Platform | None = None
        self._resources = AsyncExitStack()
        self._opening = asyncio.Lock()
        self._quoter: TpmQuoter | None = None
        self._software: SoftwareTpm | None = None
        self._batcher = QuoteBatcher(self._quote_now, self._tpm_queue)
        self.tcti: str | None = None
        self.simulate_debug = False  # a fault for tests, which every broker refuses

    async def close(self) -> None:
        await self._batcher.close()
        await self._resources.aclose()

    def require(self, *, platform: bool, tpm: bool) -> None:
        if (platform and not self._record.platform) or (tpm and self._record.ak_handle is None):
            self._load()  # the host may have enrolled since a resident runner last looked
        if platform and not self._record.platform:
            raise Refused(
                "host-not-enrolled", "This host has not enrolled with the broker.", ENROL_REMEDY
            )
        if tpm and self._record.ak_handle is None:
            raise Refused(
                "tpm-not-enrolled",
                "The manifest asks for a TPM quote, and this host has enrolled no TPM.",
                ENROL_REMEDY,
            )

    async def prepare(self, *, tpm: bool) -> None:
        if tpm:
            await self.open_tpm()
        if self._record.platform:
            self._simulated_platform()

    async def open_tpm(self) -> "TpmQuoter":
        """Connect to the TPM, having started it if it is a software one."""
        self.require(platform=False, tpm=True)
        async with self._opening:
            if self._quoter is None:
                await self._resources.aclose()  # of one that has died, or was only half opened
                self.tcti = self._record.tcti or await self._start_software_tpm()
                from enclave.host.tpm.quoting import TpmQuoter

                handle = self._record.ak_handle or 0
                self._quoter = await asyncio.to_thread(TpmQuoter, self.tcti, handle)
                self._resources.callback(self._quoter.close)
            return self._quoter

    async def _start_software_tpm(self) -> str:
        from sim.tpm.software import SoftwareTpm, working_place

        # Recorded, for a SIGKILL to the whole control group leaves nobody to remove it.
        folder = self._resources.enter_context(temporary_folder("enclave-tpm-", working_place()))
        self._software = SoftwareTpm(self._enrolment.tpm_state, folder=folder)
        await self._resources.enter_async_context(self._software)
        return self._software.tcti

    async def tpm_quote(self, qualifying_data: bytes) -> dict[str, Any]:
        """Evidence for `qualifying_data`, from a quote that other runs may share."""
        return await self._batcher.quote(qualifying_data)

    def _tpm_queue(self) -> Path | None:
        # Every runner has a software TPM of its own, but all of them share any other.
        return self._enrolment.folder / "tpm-queue" if self._record.tcti else None

    async def _quote_now(self, qualifying_data: bytes) -> dict[str, Any]:
        quoter = await self.open_tpm()
        try:
            return await asyncio.to_thread(quoter.quote, qualifying_data)  # a chip takes 20-600 ms
        except Unavailable:
            if self._software is None or await asyncio.to_thread(self._software.answers):
                raise
        self._quoter = None  # swtpm has died, and another starts from the same state
        return await asyncio.to_thread((await self.open_tpm()).quote, qualifying_data)

    def simulated_quote(self, measurement: str, report_data: bytes, **signer: Any) -> bytes:
        """`signer` may give `mrsigner`, `isv_prod_id` and `isv_svn`."""
        return self._simulated_platform().quote(
            mrenclave=bytes.fromhex(measurement),
            report_data=report_data,
            debug=self.simulate_debug,
            **signer,
        )

    def _simulated_platform(self) -> "Platform":
        if self._platform is None:
            if not self._record.platform:
                raise Refused("host-not-enrolled", "This host has no simulated platform.")
            from sim.sgx.platform import Platform

            self._platform = Platform.from_json(self._record.platform)
        return self._platform

    def _load(self) -> None:
        self._record, self._platform = self._enrolment.load() or self._record, None
