"""A client for version 4 of the API that Intel's PCS and a PCCS share. It trusts no answer."""

import asyncio
import re
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from attest.base.inputs import decode_binary
from attest.base.net.proxy import Proxy, client_failure, client_options, client_trouble
from attest.errors import BadInput, Unavailable
from attest.sgx import MAX_COLLATERAL_BYTES, Collateral, Family

if TYPE_CHECKING:
    import aiohttp

INTEL_PCS = "https://api.trustedservices.intel.com"
TIMEOUT_SECONDS = 20.0  # for all four requests together
MAX_REPLY_BYTES = MAX_COLLATERAL_BYTES // 8  # so that four still fit when spelled in hex

# The PCS has no route for this CRL. The address is the one in Intel's root certificate.
_INTEL_ROOT_CRL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"
_API_PATH = re.compile(r"(/(sgx|tdx)/certification/v(?P<version>\d+))?/*$")
_REMEDY = "Check the collateral service, or import collateral from a machine that reaches one."
_NO_EARLY = "; a PCCS that is filled offline may hold the standard track alone"


class _Reply(NamedTuple):
    body: bytes
    headers: Mapping[str, str]

    def chain(self, header: str) -> str:
        if header not in self.headers:
            raise ValueError(f"the {header} header is missing")
        return unquote(self.headers[header])

    def signed(self, member: str) -> tuple[str, bytes]:
        # The signature is over the member's very bytes, so they are cut out, not encoded again.
        members = msgspec.json.decode(self.body, type=dict[str, msgspec.Raw])
        if not {member, "signature"} <= members.keys():
            raise ValueError(f"{member} or its signature is missing")
        signature = msgspec.json.decode(members["signature"], type=str)
        return bytes(members[member]).decode(), bytes.fromhex(signature)


class CollateralService:
    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        ca: str | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        """`ca` is PEM, trusted in place of the system's roots: a PCCS often signs its own."""
        self._base, self._proxy = _base_url(url), proxy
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
        import aiohttp  # slow to import, and an offline verifier never gets here

        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                aiohttp.ClientSession(trust_env=self._proxy is None) as session,
            ):
                urls = self.urls(family, early=early)
                return _assemble(*[await self._get(session, url) for url in urls])
        except TimeoutError:
            cause = f"did not answer within {TIMEOUT_SECONDS:g} s"
        except aiohttp.ClientError as error:
            cause = f"failed: {client_trouble(self._proxy, error) or client_failure(error)}"
        except (ValueError, RecursionError, BadInput) as error:
            cause = f"gave an unusable answer: {error.args[0]}"
        raise Unavailable(f"The collateral service {self._base} {cause.rstrip('.')}.", _REMEDY)

    async def _get(self, session: "aiohttp.ClientSession", url: str) -> _Reply:
        route = client_options(self._proxy, url)
        headers = route.pop("headers", self._headers if url.startswith(f"{self._base}/") else {})
        # A redirect could take the API key elsewhere.
        async with session.get(
            url, headers=headers, ssl=self._tls, allow_redirects=False, **route
        ) as reply:
            if reply.status != 200:
                lacks_early = reply.status == 404 and url.endswith("update=early")
                raise ValueError(f"HTTP {reply.status} for {url}{_NO_EARLY if lacks_early else ''}")
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise ValueError(f"more than {MAX_REPLY_BYTES:,} bytes for {url}")
            return _Reply(bytes(body), reply.headers)


def _assemble(tcb: _Reply, qe: _Reply, pck_crl: _Reply, root_crl: _Reply) -> Collateral:
    tcb_info, tcb_info_signature = tcb.signed("tcbInfo")
    qe_identity, qe_identity_signature = qe.signed("enclaveIdentity")
    return Collateral(
        tcb_info=tcb_info,
        tcb_info_signature=tcb_info_signature,
        tcb_info_issuer_chain=tcb.chain("TCB-Info-Issuer-Chain"),
        qe_identity=qe_identity,
        qe_identity_signature=qe_identity_signature,
        qe_identity_issuer_chain=qe.chain("SGX-Enclave-Identity-Issuer-Chain"),
        # Services differ: DER, PEM, or DER spelled in hex.
        pck_crl=decode_binary(pck_crl.body, "the PCK CRL"),
        pck_crl_issuer_chain=pck_crl.chain("SGX-PCK-CRL-Issuer-Chain"),
        root_ca_crl=decode_binary(root_crl.body, "the root CA's CRL"),
    )


def _base_url(url: str) -> str:
    """Also takes the address as sgx_default_qcnl.conf has it, with the API's path."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or "@" in parts.netloc:
        raise BadInput(
            "The collateral service's address is not a plain http(s) URL.",
            f"Write it as {INTEL_PCS} or https://pccs.example:8081, with no password or query.",
        )
    if any(match["version"] not in (None, "4") for match in _API_PATH.finditer(parts.path)):
        raise BadInput("Only version 4 of the PCS API will do.", "End the address in /v4.")
    return f"{parts.scheme}://{parts.netloc.lower()}{_API_PATH.sub('', parts.path)}"
