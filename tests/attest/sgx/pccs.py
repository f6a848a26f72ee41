"""A collateral service on loopback, with the routes, headers and encodings of Intel's PCCS."""

from urllib.parse import quote

from aiohttp import web

from attest.sgx import INTEL_ROOT
from attest.sgx.endorsements import authenticate


class Pccs:
    def __init__(self):
        self.requests = []
        self.early = None  # what `update=early` gets, if the tracks differ
        self.fault = None  # a handler that answers in place of the real ones

    def serve(self, collateral, root=INTEL_ROOT):
        self.collateral, self.family = collateral, authenticate(collateral, root).family

    async def start(self, tls=None):
        app = web.Application()
        app.router.add_get("/{tee}/certification/v4/{route:.*}", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        self.requests.append(request)
        if self.fault:
            return await self.fault(request)
        query = dict(request.query)
        tee, fmspc, ca = self.family
        asked = (request.match_info["tee"], request.match_info["route"], query)
        held = self.early or self.collateral  # CRLs come in one edition only
        if asked[1] in ("tcb", "qe/identity") and query.pop("update", None) != "early":
            held = self.collateral
        if asked == (tee, "tcb", {"fmspc": fmspc.upper()}):
            body = _signed("tcbInfo", held.tcb_info, held.tcb_info_signature)
            return _reply(body, "TCB-Info-Issuer-Chain", held.tcb_info_issuer_chain)
        if asked == (tee, "qe/identity", {}):
            body = _signed("enclaveIdentity", held.qe_identity, held.qe_identity_signature)
            return _reply(body, "SGX-Enclave-Identity-Issuer-Chain", held.qe_identity_issuer_chain)
        if asked == ("sgx", "pckcrl", {"ca": ca, "encoding": "der"}):
            return _reply(held.pck_crl, "SGX-PCK-CRL-Issuer-Chain", held.pck_crl_issuer_chain)
        if asked == ("sgx", "rootcacrl", {}):
            return web.Response(text=held.root_ca_crl.hex())
        return web.Response(status=404)


def _signed(member, text, signature):
    return f'{{"{member}":{text},"signature":"{signature.hex()}"}}'.encode()


def _reply(body, header, chain):
    return web.Response(body=body, headers={header: quote(chain, safe="")})
