"""A broker and an enclave that really sign, and can be told to lie about any field."""

import hashlib
import json
from datetime import UTC, datetime, timedelta

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from attest import receipts
from attest.base.certificates import Credential
from attest.identity import BrokerIdentity
from attest.receipts.statement import PAYLOAD_TYPE, Envelope
from attest.wire import statements
from attest.wire.closing import CLOSING, ClosingClaims
from attest.wire.encoding import unb64
from attest.wire.keys import CURVE, to_jwk
from enclave.config import Agent, BundleConfig, NetworkRule
from tests.attest.broker.harness import AGENT, MEASUREMENT, Guest

# Its collateral lasts a month, and so has long expired.
STARTED = datetime.now(UTC).replace(microsecond=0) - timedelta(days=90)
INPUT, OUTPUT = b"a sealed input", b"a sealed output"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Owner:
    def __init__(self, vendor, machine, *, simulated=True):
        self.vendor, self.machine = vendor, machine
        self.key = ec.generate_private_key(CURVE)
        self.identity = BrokerIdentity(
            simulated=simulated,
            ca=Credential.create("a broker", ca=True).certificate_pem,
            statement_key=to_jwk(self.key.public_key()),
        )
        self.config = BundleConfig(
            Agent(AGENT, "agent.py"), self.identity, network=(NetworkRule("api.example.com"),)
        )

    def collateral(self, **terms):
        return self.vendor.collateral(at=STARTED, lifetime=timedelta(days=30), **terms)

    def run(self, *, wish=None, quote=None, closing=None, manifest=None, **observed):
        """A receipt. Each argument replaces part of what an honest party would say."""
        guest = Guest(None, self.identity, self.machine, **{"job": "job-1"} | (wish or {}))
        guest.nonce = "a-nonce"
        sent = guest.evidence(**quote or {})["tee-evidence"]
        manifest = manifest or msgspec.json.encode(self.config).decode()
        claims = ClosingClaims(
            broker=self.identity.fingerprint,
            lease="lease-1",
            job="job-1",
            manifest_sha256=sha256(manifest.encode()),
            ending="exited",
            exit_status=0,
            inputs={"/data": sha256(INPUT)},
            outputs={"/out": sha256(OUTPUT)},
            failures=[],
        ) | (closing or {})
        statement = statements.sign(CLOSING, claims, guest.key)
        ak = json.loads(sent["additional_evidence"]).get("tpm", {}).get("ak_public")
        seen = receipts.Observed(
            broker=self.identity.fingerprint,
            simulated=self.identity.simulated,
            lease="lease-1",
            job="job-1",
            agent=AGENT,
            measurement=(quote or {}).get("measurement", MEASUREMENT),
            tcb_status="UpToDate",
            host=ak and receipts.EnrolledHost(name="node-1", ek="0" * 64, ak=sha256(unb64(ak))),
            policy_version=3,
            released=("key",),
            calls=(call(),),
            started=STARTED,
            last_attested=STARTED,
            closed=STARTED + timedelta(seconds=42),
            evidence=receipts.Evidence(
                nonce=guest.nonce,
                key=guest.pubkey,
                additional_evidence=sent["additional_evidence"],
                quote=unb64(sent["primary_evidence"]["quote"]),
                collateral=self.collateral(),
            ),
        )
        asserted = claims | {"statement": statement, "manifest": manifest}
        return receipts.Receipt(
            observed=replace(seen, **observed),
            asserted=msgspec.convert(asserted, receipts.Asserted),
            reported=receipts.Reported(backend="sim"),
        )

    def sign(self, receipt):
        return receipts.sign(receipt, self.key)

    def sign_statement(self, statement, payload_type=PAYLOAD_TYPE):
        payload = json.dumps(statement).encode()
        return msgspec.json.encode(Envelope.sign(payload_type, payload, self.key))

    def verify(self, receipt, **options):
        data = receipt if isinstance(receipt, bytes) else self.sign(receipt)
        return receipts.verify_receipt(data, self.identity, **{"root": self.vendor.root} | options)


def call(**fields):
    usual = {"secret": "model-key", "host": "api.example.com", "method": "POST", "path": "/v1/chat"}
    outcome = {"status": 200, "sent": 1834, "received": 412}
    return receipts.RelayedCall(**{"time": STARTED} | usual | outcome | fields)


def observing(receipt, **fields):
    return replace(receipt, observed=replace(receipt.observed, **fields))


def with_evidence(receipt, **fields):
    return observing(receipt, evidence=replace(receipt.observed.evidence, **fields))


def asserting(receipt, **fields):
    return replace(receipt, asserted=replace(receipt.asserted, **fields))


def statement_in(data):
    return json.loads(unb64(json.loads(data)["payload"]))
