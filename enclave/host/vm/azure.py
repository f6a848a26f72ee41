"""A VM with Azure's paravisor, whose vTPM signs for it. `attest.azure` judges the result."""

import ssl
from typing import Any

import msgspec

from attest.base.net.requests import RequestFailed, request
from attest.base.net.urls import Url
from attest.errors import Refused, Unavailable
from attest.evidence.runner import BUNDLE_PCR, bundle_event, holds_only
from attest.wire.encoding import b64url, unb64url
from enclave.host.quotes import Evidence
from enclave.host.vm.hardware import NEW_VM, Hardware, device_errors
from enclave.host.vm.vtpm import Vtpm

METADATA_SERVICE = "http://169.254.169.254"
HCL_REPORT_INDEX, AK_HANDLE = 0x01400001, 0x81000003

_TD_REPORT, _REPORT_TYPE = slice(32, 32 + 1024), slice(1224, 1228)  # in the paravisor's report
_TEES = {2: "azure-snp", 4: "azure-tdx"}
_NONCE_BYTES = 48  # the rest of the report data is zeros, which do not fit in a quote
_MAX_REPLY_BYTES, _TIMEOUT_SECONDS = 64 * 1024, 30


class AzureVm(Hardware):
    """The processor's report is that of the boot. Each quote of the vTPM is fresh."""

    def __init__(self, vtpm: Vtpm, metadata: Url | None = None) -> None:
        """The `metadata` service turns a TD report into a quote, and has a VCEK's certificate."""
        super().__init__()
        self._vtpm, self._metadata = vtpm, metadata
        self._td_quote = b""
        with device_errors():
            self._hcl_report = vtpm.read_index(HCL_REPORT_INDEX)
        if (kind := int.from_bytes(self._hcl_report[_REPORT_TYPE], "little")) not in _TEES:
            raise Unavailable(
                "The paravisor's report is from neither SEV-SNP nor TDX.",
                "Create the VM with the security type ConfidentialVM.",
            )
        self.tee = _TEES[kind]

    def _fix(self, digest: bytes) -> None:
        self._vtpm.extend(BUNDLE_PCR, bundle_event(digest, "sha256"))
        if not holds_only(digest, self._vtpm.read_pcrs()[BUNDLE_PCR], "sha256"):
            cause = f"PCR {BUNDLE_PCR} had been extended before."
            raise Refused("bundle-not-measured", cause, NEW_VM)

    def _sign(self, report_data: bytes, bundle: bytes) -> Evidence:
        message, signature = self._vtpm.quote(AK_HANDLE, report_data[:_NONCE_BYTES])
        pcrs = [value.hex() for value in self._vtpm.read_pcrs()]  # the image extends none later
        quote = {"signature": signature, "message": message, "pcrs": pcrs}
        return {"hcl_report": self._hcl_report, "tpm_quote": quote, "bundle": bundle}

    async def _endorsements(self) -> Evidence:
        """Each is fetched once. The service belongs to the host, so the broker checks both."""
        try:
            if self.tee == "azure-snp":
                if not self.vek:
                    reply = await self._ask("GET", "/metadata/THIM/amd/certification")
                    self.vek = ssl.PEM_cert_to_DER_cert(reply["vcekCert"].strip())
                return {"vek": self.vek}
            if not self._td_quote:
                body = msgspec.json.encode({"report": b64url(self._hcl_report[_TD_REPORT])})
                reply = await self._ask("POST", "/acc/tdquote", body)
                self._td_quote = unb64url(reply["quote"].rstrip("="))
            return {"td_quote": self._td_quote}
        except RequestFailed as failure:
            why = str(failure)
        except (ValueError, KeyError, RecursionError):
            why = "its reply cannot be read"
        wanted = "certificate for this chip" if self.tee == "azure-snp" else "TD quote"
        raise Unavailable(
            f"Azure's metadata service gave no {wanted}: {why}.",
            "Check that the VM's network lets it reach that service, and try again.",
        )

    async def _ask(self, method: str, path: str, body: bytes | None = None) -> dict[str, Any]:
        if self._metadata is None:
            raise RequestFailed("this VM has none")
        reply = await request(
            method,
            self._metadata,
            path,
            tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # unused: the service has plain HTTP
            limit=_MAX_REPLY_BYTES,
            timeout=_TIMEOUT_SECONDS,
            body=body,
            headers={"Metadata": "true", "Content-Type": "application/json"},
        )
        if reply.status != 200:
            raise RequestFailed(f"it answered HTTP {reply.status}")
        members = msgspec.json.decode(reply.body, type=dict[str, Any])
        return {name: value for name, value in members.items() if isinstance(value, str)}
