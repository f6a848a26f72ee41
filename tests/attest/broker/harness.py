"""A guest and a host that follow the protocol, and can be told to lie at any step."""

import asyncio
import json
import ssl
import time
from functools import partial
from typing import NamedTuple

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from attest.client.joining import enrol
from attest.errors import Refused
from attest.policy import Grant
from attest.wire import jwe, kbs, statements, tls
from attest.wire.encoding import b64
from attest.wire.keys import CURVE, from_jwk
from enclave.host.tpm.enrolment import activate

AGENT = "triage"
MEASUREMENT = "a1" * 32
OTHER_MEASUREMENT = "b2" * 32
VALUE = b"sk-canary-5d41402abc4b2a76"
HELLO = {"version": kbs.VERSION, "tee": "sgx", "extra-params": {}}


def grant(**fields):
    """With no grace, so that new collateral applies at once."""
    usual = {"agent": AGENT, "measurements": (MEASUREMENT,), "secrets": ("key",), "tcb_grace": 0.0}
    return Grant(**usual | fields)


class Clock:
    ahead = 0.0

    def __call__(self):
        return time.time() + self.ahead


class Machine(NamedTuple):
    """A software TPM, and a simulated SGX platform."""

    tcti: str
    keys: object
    quoter: object
    platform: object

    async def enrol(self, url, token, **lies):
        honest = {
            "ek_public": self.keys.ek_public,
            "ek_certificate": self.keys.ek_certificate,
            "ek_chain": self.keys.ek_chain,
            "ak_public": self.keys.ak_public,
            "ppid": self.platform.ppid,
            "name": "node-2",
            "activate": partial(activate, self.tcti, self.keys),
        }
        return await enrol(url, token, **honest | lies)


class refused:  # noqa: N801 (it reads as pytest.raises does)
    """Expect a refusal with this code, whose cause has all of these words."""

    def __init__(self, code, *words):
        self.code, self.words = code, words

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            pytest.fail(f"not refused; expected {self.code}")
        if not isinstance(error, Refused):
            return False
        assert error.code == self.code, error.cause
        assert all(word in str(error) for word in self.words), str(error)
        return True


def pinned(identity):
    context = ssl.create_default_context(cadata=identity.ca)
    tls.narrow(context)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


class Wire:
    """One kept-alive connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, address, context):
        name = kbs.BROKER_NAME
        return cls(*await asyncio.open_connection(*address, ssl=context, server_hostname=name))

    async def send(self, path, body=None, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        content = b"" if body is None else content
        fields = {"Host": kbs.BROKER_NAME, "Content-Length": len(content), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        method = "GET" if body is None else "POST"
        self.writer.write(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        replied = {name.lower(): value for name, _, value in (n.partition(": ") for n in lines)}
        content = await self.reader.readexactly(int(replied["content-length"]))
        is_json = replied.get("content-type") == "application/json"
        return int(first.split()[1]), replied, json.loads(content) if is_json else content.decode()

    def close(self):
        self.writer.transport.abort()


class Guest:
    def __init__(self, address, identity, machine, **claims):
        self.address, self.identity, self.machine = address, identity, machine
        self.key = ec.generate_private_key(CURVE)
        self.pubkey = jwe.tee_pubkey(self.key.public_key())
        self.claims = {
            "version": 1,
            "broker": identity.fingerprint,
            "agent": AGENT,
            "secrets": ["key"],
            "job": None,
            "lease": None,
        } | claims
        self.cookie = self.nonce = self.token = ""
        self.lease = {}

    async def ask(self, path, body=None, headers=None):
        wire = await Wire.open(self.address, pinned(self.identity))
        try:
            sent = {"Cookie": self.cookie} if headers is None else headers
            status, replied, reply = await wire.send(path, body, sent)
        finally:
            wire.close()
        if "set-cookie" in replied:
            self.cookie = replied["set-cookie"].partition(";")[0]
        if status == 401:
            raise Refused(reply["code"], reply["detail"], reply["remedy"])
        if status != 200:
            raise HttpError(status, reply)
        return reply

    async def challenge(self):
        self.nonce = (await self.ask(kbs.AUTH_PATH, HELLO))["nonce"]

    def tpm_evidence(self, machine=None, nonce=None, pubkey=None):
        bound = kbs.tpm_qualifying_data(nonce or self.nonce, pubkey or self.pubkey)
        return (machine or self.machine).quoter.quote(bound)

    def proof(self):
        if self.claims["lease"] is None:
            return None
        held = kbs.possession_claims(self.claims["broker"], self.claims["lease"], self.nonce)
        return statements.sign(statements.POSSESSION, held, self.key)

    def evidence(self, *, tpm=True, platform=None, measurement=MEASUREMENT, **report):
        """`tpm` is True for an honest quote, False for none, or the evidence to send."""
        additional = {kbs.EXTENSION: {"proof": self.proof()} | self.claims}
        if tpm:
            additional["tpm"] = self.tpm_evidence() if tpm is True else tpm
        text = json.dumps(additional)
        quote = (platform or self.machine.platform).quote(
            mrenclave=bytes.fromhex(measurement),
            report_data=kbs.tee_report_data(self.nonce, self.pubkey, text),
            **report,
        )
        return {
            "init-data": None,
            "runtime-data": {"nonce": self.nonce, "tee-pubkey": self.pubkey},
            "tee-evidence": {
                "primary_evidence": {"quote": b64(quote)},
                "additional_evidence": text,
            },
        }

    async def submit(self, evidence):
        return self.accept(await self.ask(kbs.ATTEST_PATH, evidence))

    def accept(self, reply):
        ours, key = reply[kbs.EXTENSION], from_jwk(self.identity.statement_key)
        self.lease = statements.verify(statements.LEASE, ours["lease"], key)
        self.claims["lease"], self.token = self.lease["id"], reply["token"]
        return ours["secrets"]

    async def attest(self, **lies):
        """Gain a lease, or renew the one held. Return the secrets' versions."""
        await self.challenge()
        return await self.submit(self.evidence(**lies))

    async def secret(self, name="key", agent=AGENT, headers=None):
        return jwe.decrypt(await self.ask(kbs.secret_path(agent, name), None, headers), self.key)

    async def standing(self):
        return await self.ask(f"{kbs.LEASES_PATH}/{self.lease['id']}", None, {})

    async def token_for(self, audience):
        return (await self.ask("/enclave/v1/token", {"audience": audience}))["token"]


class HttpError(Exception):
    def __init__(self, status, reply):
        super().__init__(status, reply)
        self.status, self.reply = status, reply


class Site(NamedTuple):
    """A serving broker that allows `grant()` and has enrolled `machine` as node-1."""

    folder: object
    broker: object
    server: object
    clock: Clock
    machine: Machine

    def guest(self, machine=None, **claims):
        return Guest(self.server.address, self.broker.identity, machine or self.machine, **claims)

    async def running(self, **lies):
        guest = self.guest()
        await guest.attest(**lies)
        return guest

    async def records(self):
        return [entry.fields for entry in await self.broker.audit_page()]
