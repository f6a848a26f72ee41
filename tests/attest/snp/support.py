"""Real cases, the command line, and a stand-in for AMD's key service."""

import json
import ssl
from datetime import datetime

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from attest.sgx import INTEL_ROOT, parse_quote
from attest.sgx.chains import signed_by
from attest.snp import AmdCollateral
from attest.snp.collateral import authenticate
from attest.wire.keys import CURVE
from enclave.cli.main import main


class Case:
    def __init__(self, folder):
        self.folder, self.name = folder, folder.name
        self.expected = json.loads(self.read("expected.json"))
        self.at = self.expected.get("at") and datetime.fromisoformat(self.expected["at"])

    def has(self, name):
        return (self.folder / name).exists()

    def read(self, name):
        return (self.folder / name).read_bytes()

    @property
    def amd(self):
        return AmdCollateral.from_files(self.read("chain.pem"), self.read("crl.der"))

    def options(self, **files):
        """Each option with its file, and the case's time."""
        named = [(f"--{name.replace('_', '-')}", self.folder / files[name]) for name in files]
        return [*(word for pair in named for word in pair), "--at", self.expected["at"]]


AMD_FILES = {"vek": "vek.der", "chain": "chain.pem", "crl": "crl.der"}


def cases_in(folder):
    cases = [Case(each) for each in sorted(folder.iterdir()) if each.is_dir()]
    assert cases
    return cases


def verify(capsys, *words):
    """The exit code of `enclave verify ... --json`, and what it printed."""
    code = main(["verify", *map(str, words), "--json"])
    return code, json.loads(capsys.readouterr().out)


def signed_quote(raw):
    """A DCAP quote that has no collateral, once its chain and its own signature are checked."""
    quote = parse_quote(raw)
    quote.pck.authenticate(INTEL_ROOT)
    key = ec.EllipticCurvePublicKey.from_encoded_point(CURVE, b"\4" + quote.attestation_key)
    assert signed_by(key, quote.signature, quote.signed)
    return quote


def chain_pem(collateral):
    return "".join(map(ssl.DER_cert_to_PEM_cert, (collateral.issuer, collateral.ark))).encode()


class Kds:
    """On loopback, with the routes and encodings of AMD's KDS Interface Specification."""

    def __init__(self):
        self.requests, self.files, self.status = [], {}, 200

    def serve(self, collateral, root):
        family = authenticate(collateral, root).family
        routes = f"/{family.key}/v1/{family.product}"
        self.files[f"{routes}/cert_chain"] = chain_pem(collateral)
        self.files[f"{routes}/crl"] = collateral.crl

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/{route:.*}", self._answer)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _answer(self, request):
        self.requests.append(request.path_qs)
        body = self.files.get(request.path_qs)
        return web.Response(body=body, status=self.status if body else 404)
