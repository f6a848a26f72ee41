"""What anyone who can reach the broker may ask."""

from aiohttp import web

from attest.base.serving import json_response
from attest.broker.attestation.enrolment import Registrar
from attest.broker.attestation.exchange import Exchange
from attest.broker.http.handling import Call, Route
from attest.broker.leases.holders import Holders
from attest.broker.runs.checkpoints import MAX_COMMIT_BYTES, Checkpointing, Commit, Health
from attest.broker.runs.closing import close
from attest.broker.runs.denials import relay_denials
from attest.broker.service import Broker
from attest.evidence import messages
from attest.evidence.messages import ACTIVATE_PATH, ENROL_PATH, decode
from attest.tokens import JWKS_PATH
from attest.wire import certification, checkpoints, kbs

MAX_ENROLMENT_BYTES = 128 * 1024
MAX_ROOM_BYTES = 128 * 1024
MAX_RECEIPT_REQUEST_BYTES = 64 * 1024


class PublicRoutes:
    """The routes of KBS, and our own for leases, runs and enrolment."""

    def __init__(self, broker: Broker, issuer: str) -> None:
        self._broker, self._issuer = broker, issuer
        self._exchange = Exchange(broker.core, broker.secret_source, issuer)
        self._holders = Holders(broker.core, broker.secret_source, issuer)
        self._checkpointing = Checkpointing(broker.core, broker.secret_source, issuer)
        self._registrar = Registrar(broker.core)
        self.table = {
            ("POST", kbs.AUTH_PATH): Route("auth", self._auth),
            ("POST", kbs.ATTEST_PATH): Route("attest", self._attest, kbs.MAX_MESSAGE_BYTES),
            ("GET", f"{kbs.RESOURCE_PATH}/"): Route("resource", self._resource),
            ("GET", f"{kbs.LEASES_PATH}/"): Route("lease", self._lease),
            ("POST", kbs.TOKEN_PATH): Route("token", self._token),
            ("POST", kbs.RELAY_PATH): Route("relay-token", self._relay_token),
            ("POST", kbs.DENIALS_PATH): Route("denials", self._denials, MAX_RECEIPT_REQUEST_BYTES),
            ("POST", kbs.ROOM_PATH): Route("room", self._room, MAX_ROOM_BYTES),
            ("POST", certification.PATH): Route("certify", self._certify),
            ("POST", checkpoints.PATH): Route("checkpoint", self._checkpoint, MAX_COMMIT_BYTES),
            ("POST", checkpoints.HEALTH_PATH): Route("checkpoint-health", self._checkpoint_health),
            ("POST", kbs.FINISH_PATH): Route("finish", self._finish),
            ("POST", kbs.CLOSE_PATH): Route("close", self._close, kbs.MAX_MESSAGE_BYTES),
            ("POST", kbs.RECEIPT_PATH): Route("receipt", self._receipt, MAX_RECEIPT_REQUEST_BYTES),
            ("POST", ENROL_PATH): Route("enrol", self._enrol, MAX_ENROLMENT_BYTES),
            ("POST", ACTIVATE_PATH): Route("activate", self._activate, MAX_ENROLMENT_BYTES),
            ("GET", JWKS_PATH): Route("jwks", lambda _: broker.token_keys()),
            ("GET", "/.well-known/openid-configuration"): Route("discovery", self._discovery),
        }

    async def _auth(self, call: Call) -> web.Response:
        challenge = await self._exchange.challenge(await call.read())
        response = json_response({"nonce": challenge.nonce, "extra-params": ""})
        cookie = f"{kbs.SESSION_COOKIE}={challenge.session}; Path=/; Secure; HttpOnly"
        response.headers["Set-Cookie"] = cookie
        return response

    async def _attest(self, call: Call) -> object:
        return await self._exchange.attest(call.caller, call.read)

    async def _resource(self, call: Call) -> object:
        agent, _, name = call.rest.partition("/secret/")
        return await self._holders.resource(call.caller, agent, name)

    async def _lease(self, call: Call) -> object:
        return await self._holders.standing(call.rest if call.rest.isalnum() else "")

    async def _token(self, call: Call) -> object:
        audience = decode(await call.read(), messages.TokenRequest).audience
        return {"token": await self._holders.token(call.caller, audience)}

    async def _relay_token(self, call: Call) -> object:
        name = decode(await call.read(), messages.RelayRequest).secret
        return await self._holders.relay_token(call.caller, name)

    async def _denials(self, call: Call) -> object:
        lease = decode(await call.read(), messages.DenialsRequest).lease
        return {"denials": await relay_denials(self._broker.core, lease)}

    async def _room(self, call: Call) -> object:
        from attest.broker.attestation.rooms import Vouching  # --dev starts a broker for every run

        broker = self._broker
        vouching = Vouching(broker.core, broker.secret_source, self._issuer)
        return {"voucher": await vouching.vouch(call.caller, await call.read())}

    async def _certify(self, call: Call) -> object:
        from attest.broker.leases.certificates import Certifier

        certifier = Certifier(self._broker.core, self._broker.secret_source, self._issuer)
        return {"certification": await certifier.certify(call.caller, await call.read())}

    async def _checkpoint(self, call: Call) -> object:
        asked = decode(await call.read(), Commit)
        return {"statement": await self._checkpointing.commit(call.caller, asked)}

    async def _checkpoint_health(self, call: Call) -> object:
        await self._checkpointing.report(call.caller, decode(await call.read(), Health))
        return {}

    async def _finish(self, call: Call) -> object:
        await self._holders.finish(call.caller)
        return {}

    async def _close(self, call: Call) -> object:
        return {"countersignature": await close(self._broker.core, call.caller, await call.read())}

    async def _receipt(self, call: Call) -> object:
        from attest.broker.runs.receipts import issue_to_bearer

        asked = decode(await call.read(), messages.ReceiptRequest)
        receipt = await issue_to_bearer(self._broker.core, asked.countersignature)
        return {"receipt": receipt.decode()}

    async def _enrol(self, call: Call) -> object:
        return await self._registrar.begin(call.caller, await call.read())

    async def _activate(self, call: Call) -> object:
        return await self._registrar.finish(call.caller, await call.read())

    async def _discovery(self, _call: Call) -> object:
        keys = (await self._broker.token_keys())["keys"]
        return {
            "issuer": self._issuer,
            "jwks_uri": self._issuer + JWKS_PATH,
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": sorted({key["alg"] for key in keys}),
        }
