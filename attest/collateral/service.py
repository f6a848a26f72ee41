"""A client for version 4 of the API that Intel's PCS and a PCCS share. It trusts no answer."""

import asyncio
import re
import ssl
from urllib.parse import unquote

import msgspec

from attest.base.inputs import decode_binary
from attest.base.net.proxy import Proxy
from attest.base.net.requests import Reply, RequestFailed, request
from attest.base.net.urls import parse_url
from attest.errors import BadInput, Unavailable
from attest.sgx import MAX_COLLATERAL_BYTES, Collateral, Family

INTEL_PCS = "https://api.trustedservices.intel.com"
TIMEOUT_SECONDS = 20.0  # for all four requests together
MAX_REPLY_BYTES = MAX_COLLATERAL_BYTES // 8  # so that four still fit when spelled in hex

# The PCS has no route for this CRL. The address is the one in Intel's root certificate.
_INTEL_CERTIFICATES = parse_url("certificates.trustedservices.intel.com", "Intel's address")
_INTEL_ROOT_CRL = f"{_INTEL_CERTIFICATES.origin}/IntelSGXRootCA.der"
_API_PATH = re.compile(r"(/(sgx|tdx)/certification/v(?P<version>\d+))?/*$")
_REMEDY = "Check the collateral service, or import collateral from a machine that reaches one."
_NO_EARLY = "; a PCCS that is filled offline may hold the standard track alone"


class CollateralService:
    """Fetches a family's four documents, and leaves checking them to the cache."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        ca: str | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        """`ca` is PEM, trusted in place of the system's roots: a PCCS often signs its own."""
        self._server = parse_url(
            url,
            "The collateral service's address",
            f"Write it as {INTEL_PCS} or https://pccs.example:8081, with no password or query.",
            schemes=("https", "http"),
            with_path=True,
        )
        path = self._server.path  # may end in the API's own, as in sgx_default_qcnl.conf
        if any(match["version"] not in (None, "4") for match in _API_PATH.finditer(path)):
            raise BadInput("Only version 4 of the PCS API will do.", "End the address in /v4.")
        self._base, self._proxy = self._server.origin.lower() + _API_PATH.sub("", path), proxy
        if api_key and not self._base.startswith("https://"):
            raise BadInput("An API key would travel in the clear.", "Use an https:// address.")
        if api_key and not re.fullmatch(r"[!-~]+", api_key.strip()):
            raise BadInput("The API key holds characters that no key has.", "Copy it again.")
        self._headers = {"Ocp-Apim-Subscription-Key": api_key.strip()} if api_key else {}
        try:
            self._tls = ssl.create_default_context(cadata=ca)
        except (ssl.SSLError, ValueError, TypeError):
            raise BadInput("The collateral service's CA is not a PEM certificate.") from None

    def urls(self, family: Family, *, early: bool = False) -> tuple[str, str, str, str]:
        """Where the TCB info, the QE identity, the PCK CRL and the root CA's CRL are."""
        own, sgx = (f"{self._base}/{tee}/certification/v4" for tee in (family.tee, "sgx"))
        return (
            f"{own}/tcb?fmspc={family.fmspc.upper()}{'&update=early' if early else ''}",
            f"{own}/qe/identity{'?update=early' if early else ''}",
            f"{sgx}/pckcrl?ca={family.ca}&encoding=der",
            _INTEL_ROOT_CRL if self._base == INTEL_PCS else f"{sgx}/rootcacrl",
        )

    async def fetch(self, family: Family, *, early: bool = False) -> Collateral:
        """Return what the service has, unchecked, or raise Unavailable."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return _assemble(*[await self._get(url) for url in self.urls(family, early=early)])
        except TimeoutError:
            cause = f"did not answer within {TIMEOUT_SECONDS:g} s"
        except RequestFailed as failure:
            cause = f"failed: {failure}"
        except (ValueError, RecursionError, BadInput) as error:
            cause = f"gave an unusable answer: {error.args[0]}"
        raise Unavailable(f"The collateral service {self._base} {cause.rstrip('.')}.", _REMEDY)

    async def _get(self, url: str) -> Reply:
        is_own = url.startswith(f"{self._base}/")  # only the service itself gets the API key
        server = self._server if is_own else _INTEL_CERTIFICATES
        reply = await request(
            "GET",
            server,
            url[len(server.origin) :],
            tls=self._tls,
            limit=MAX_REPLY_BYTES,
            timeout=2 * TIMEOUT_SECONDS,
            headers=self._headers if is_own else None,
            proxy=self._proxy,
            system_proxy=True,
        )
        if reply.status != 200:
            lacks_early = reply.status == 404 and url.endswith("update=early")
            raise ValueError(f"HTTP {reply.status} for {url}{_NO_EARLY if lacks_early else ''}")
        return reply


def _chain(reply: Reply, header: str) -> str:
    if header not in reply.headers:
        raise ValueError(f"the {header} header is missing")
    return unquote(reply.headers[header])


def _signed(reply: Reply, member: str) -> tuple[str, bytes]:
    # The signature is over the member's very bytes, so they are cut out, not encoded again.
    members = msgspec.json.decode(reply.body, type=dict[str, msgspec.Raw])
    if not {member, "signature"} <= members.keys():
        raise ValueError(f"{member} or its signature is missing")
    signature = msgspec.json.decode(members["signature"], type=str)
    return bytes(members[member]).decode(), bytes.fromhex(signature)


def _assemble(tcb: Reply, qe: Reply, pck_crl: Reply, root_crl: Reply) -> Collateral:
    tcb_info, tcb_info_signature = _signed(tcb, "tcbInfo")
    qe_identity, qe_identity_signature = _signed(qe, "enclaveIdentity")
    return Collateral(
        tcb_info=tcb_info,
        tcb_info_signature=tcb_info_signature,
        tcb_info_issuer_chain=_chain(tcb, "TCB-Info-Issuer-Chain"),
        qe_identity=qe_identity,
        qe_identity_signature=qe_identity_signature,
        qe_identity_issuer_chain=_chain(qe, "SGX-Enclave-Identity-Issuer-Chain"),
        # Services differ: DER, PEM, or DER spelled in hex.
        pck_crl=decode_binary(pck_crl.body, "the PCK CRL"),
        pck_crl_issuer_chain=_chain(pck_crl, "SGX-PCK-CRL-Issuer-Chain"),
        root_ca_crl=decode_binary(root_crl.body, "the root CA's CRL"),
    )
