"""One attestation, from the broker's challenge to the delivery of the secrets."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, cast

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import jwe, kbs, statements
from attest.wire.encoding import b64, canonical_json
from attest.wire.keys import CURVE, from_jwk
from enclave.contract import layout, messages
from enclave.contract.config import Config
from enclave.guest import fingerprints
from enclave.guest.broker import BrokerConnection, errors_as_outages, pinned_context
from enclave.guest.delivery import deliver, sensitive_part
from enclave.guest.failures import Refusal
from enclave.guest.link import RunnerLink, connect
from enclave.guest.quotes import tee_quote
from enclave.guest.tee import DEFAULT_TEE


class Attester:
    """Holds the key that both quotes vouch for. The key is made here and never leaves."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._key = ec.generate_private_key(CURVE)
        self._tee_pubkey = jwe.tee_pubkey(self._key.public_key())
        self._tls = pinned_context(config["broker"]["ca"])
        self._secret_versions: dict[str, object] = {}
        self._credentials = ("", "")
        self._has_asked = False
        self._idle: list[BrokerConnection] = []  # the first attestation's, for a short run's close
        self.statement_key = from_jwk(config["broker"]["statement_key"])
        self.broker_digest = hashlib.sha256(canonical_json(config["broker"])).hexdigest()
        self.tee = DEFAULT_TEE
        self.job_id: str | None = None  # as the host gave it
        self.replaces: list[str] = []  # likewise
        self.job: kbs.JobOrder | None = None  # as the broker gave it
        self.lease = cast("kbs.LeaseClaims", {})  # empty until the first attestation
        self.lease_began = self.lease_lapses = 0.0  # on this process's monotonic clock

    def sign(self, kind: str, claims: Mapping[str, object]) -> str:
        return statements.sign(kind, claims, self._key)

    @errors_as_outages()
    def attest(self, runner: RunnerLink, timeout: float) -> None:
        """Gain or renew the lease, and deliver the secrets that are due."""
        began, finished, is_first = time.monotonic(), _step_timer(runner), not self.lease
        with ExitStack() as held:
            broker = held.enter_context(self._connect(timeout))
            hello = {"version": kbs.VERSION, "tee": self.tee, "extra-params": {}}
            nonce = broker.request(kbs.AUTH_PATH, hello)["nonce"]
            finished("challenged")

            additional: dict[str, object] = {kbs.EXTENSION: self._claims(nonce)}
            if self._config["tpm"]:
                bound = kbs.tpm_qualifying_data(nonce, self._tee_pubkey)
                additional["tpm"] = runner.ask(messages.TpmQuote(qualifying_data=bound))
                finished("TPM quote")
            additional_text = json.dumps(additional)
            quote = tee_quote(kbs.tee_report_data(nonce, self._tee_pubkey, additional_text), runner)
            finished("SGX quote" if self.tee == DEFAULT_TEE else "VM evidence")

            request = {
                "init-data": None,
                "runtime-data": {"nonce": nonce, "tee-pubkey": self._tee_pubkey},
                "tee-evidence": {
                    "primary_evidence": {"quote": b64(quote)},
                    "additional_evidence": additional_text,
                },
            }
            self._has_asked = True
            reply = broker.request(kbs.ATTEST_PATH, request)
            grant = reply[kbs.EXTENSION]
            if is_first and self.job_id is not None:
                self.job = json.loads(jwe.decrypt(grant["order"], self._key))
            self._credentials = broker.cookie, reply["token"]
            self._accept_lease(grant["lease"], nonce, began)
            runner.ask(messages.Lease(statement=grant["lease"]))
            finished("verified")

            if self._fetch_secrets(broker, runner, grant["secrets"]):
                finished("secret released")
            if is_first:
                held.pop_all()
                self._idle.append(broker)

    @errors_as_outages()
    def ask_as_holder(self, path: str, body: object, timeout: float) -> dict[str, Any]:
        """Make a request that only the lease's holder may make."""
        # The cookie goes stale during a renewal, and the token after five minutes: show both.
        cookie, token = self._credentials
        with self._connect(timeout, cookie) as broker:
            return broker.request(path, body, token)

    @errors_as_outages()
    def close(self, request: Mapping[str, object], timeout: float) -> str:
        """Send the closing statement, and return the broker's countersignature."""
        with self.take_idle_connection() or self._connect(timeout) as broker:
            broker.socket.settimeout(timeout)
            return str(broker.request(kbs.CLOSE_PATH, request)["countersignature"])

    def take_idle_connection(self) -> BrokerConnection | None:
        try:
            return self._idle.pop()
        except IndexError:  # two threads may ask at once
            return None

    def _connect(self, timeout: float, cookie: str = "") -> BrokerConnection:
        return BrokerConnection(connect(layout.BROKER_ADDRESS, timeout), self._tls, cookie)

    def _claims(self, nonce: str) -> dict[str, object]:
        lease, proof = self.lease.get("id"), None
        # An attempt whose answer was lost may have begun the job, which only this key can resume.
        if self._has_asked and (subject := lease or self.job_id):
            held = kbs.possession_claims(self.broker_digest, subject, nonce)
            proof = self.sign(statements.POSSESSION, held)
        return {
            "version": kbs.EXTENSION_VERSION,
            "broker": self.broker_digest,
            "agent": self._config["agent"]["name"],
            "secrets": [secret["name"] for secret in self._config["secrets"]],
            "job": self.job_id,
            "lease": lease,
            "proof": proof,
            **({"replaces": self.replaces} if self.replaces and not lease else {}),
        }

    def _accept_lease(self, statement: str, nonce: str, began: float) -> None:
        try:
            lease = statements.verify(statements.LEASE, statement, self.statement_key)
        except ValueError as error:
            raise Refusal("impostor-broker", f"The lease is not the broker's: {error}.") from None
        if lease["nonce"] != nonce:
            raise Refusal("impostor-broker", "The lease answers another challenge.")
        self.lease = cast("kbs.LeaseClaims", lease)
        self.lease_began, self.lease_lapses = began, began + lease["exp"] - lease["iat"]

    def _fetch_secrets(
        self, broker: BrokerConnection, runner: RunnerLink, versions: dict[str, object]
    ) -> bool:
        """Fetch each secret once, and a file again when its version changes. A token never does."""
        held, agent, fetched = self._secret_versions, self._config["agent"]["name"], False
        for secret in self._config["secrets"]:
            name, rotates = secret["name"], secret["file"] and not secret["relay"]
            if name in held and not (rotates and held[name] != versions[name]):
                continue
            if secret["relay"]:
                encrypted = broker.request(kbs.RELAY_PATH, {"secret": name})
            else:
                encrypted = broker.request(kbs.secret_path(agent, name))
            value = jwe.decrypt(encrypted, self._key)
            fingerprints.tell(runner, self._config, name, sensitive_part(secret, value))
            deliver(secret, value)
            held[name], fetched = versions[name], True
        return fetched


def _step_timer(runner: RunnerLink) -> Callable[[str], None]:
    last = time.monotonic()

    def finished(step: str) -> None:
        nonlocal last
        began, last = last, time.monotonic()
        runner.tell(messages.StepDone(name=step, seconds=last - began))

    return finished
