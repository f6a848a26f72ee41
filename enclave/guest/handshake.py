"""One attestation, from the broker's challenge to secrets in hand."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import closing, jwe, kbs, statements
from attest.wire.encoding import b64, canonical_json
from attest.wire.keys import CURVE, from_jwk
from enclave.contract import layout
from enclave.guest import fingerprints
from enclave.guest.broker import BrokerConnection, pinned_context
from enclave.guest.delivery import deliver
from enclave.guest.failures import Outage, Refusal
from enclave.guest.link import RunnerLink, connect
from enclave.guest.quotes import sgx_quote

_T = TypeVar("_T")


class Attester:
    """Holds the key that both quotes vouch for. It is made here and never leaves."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._key = ec.generate_private_key(CURVE)
        self._tee_pubkey = jwe.tee_pubkey(self._key.public_key())
        self._tls = pinned_context(config["broker"]["ca"])
        self._statement_key = from_jwk(config["broker"]["statement_key"])
        self._secret_versions: dict[str, object] = {}
        self._credentials = ("", "")
        self._broker = hashlib.sha256(canonical_json(config["broker"])).hexdigest()
        self._has_asked = False
        self._kept: list[BrokerConnection] = []  # the first attestation's, for a short run's close
        self.job: str | None = None  # the id, which is the host's word
        # The job's agent, measurement, args, inputs and outputs: the broker's word.
        self.order: dict[str, Any] | None = None
        self.lease: dict[str, Any] = {}
        self.lease_began = 0.0  # on this process's monotonic clock

    @property
    def lease_lapses(self) -> float:
        return float(self.lease_began + self.lease["exp"] - self.lease["iat"])

    def attest(self, runner: RunnerLink, timeout: float) -> None:
        """Gain or renew the lease, and deliver the secrets that are due."""
        _or_outage(lambda: self._exchange(runner, timeout))

    def ask_as_holder(self, path: str, body: object, timeout: float) -> dict[str, Any]:
        # The cookie goes stale during a renewal, and the token after five minutes: show both.
        cookie, token = self._credentials

        def ask() -> dict[str, Any]:
            with self._connect(timeout, cookie) as broker:
                return broker.request(path, body, token)

        return _or_outage(ask)

    def sign_closing(self, manifest: bytes, **outcome: Any) -> dict[str, object]:
        lease, digest = self.lease["id"], hashlib.sha256(manifest).hexdigest()
        claims = closing.closing_claims(
            broker=self._broker, lease=lease, job=self.job, manifest_sha256=digest, **outcome
        )
        statement = statements.sign(closing.CLOSING, claims, self._key)
        return {"lease": lease, "statement": statement, "manifest": manifest.decode()}

    def close(self, request: Mapping[str, object], timeout: float) -> str:
        """Send the closing statement, and return the broker's countersignature."""

        def ask() -> str:
            with self._take_kept(timeout) or self._connect(timeout) as broker:
                return str(broker.request(kbs.CLOSE_PATH, request)["countersignature"])

        return _or_outage(ask)

    def hang_up(self) -> None:
        """A long run leaves no idle connection at the broker."""
        if kept := self._take_kept(1.0):
            kept.close()

    def _take_kept(self, timeout: float) -> BrokerConnection | None:
        try:
            kept = self._kept.pop()
        except IndexError:
            return None
        kept.set_timeout(timeout)
        return kept

    def _connect(self, timeout: float, cookie: str = "") -> BrokerConnection:
        return BrokerConnection(connect(layout.BROKER_ADDRESS, timeout), self._tls, cookie)

    def _exchange(self, runner: RunnerLink, timeout: float) -> None:
        began = time.monotonic()
        finished = _step_timer(runner)
        is_first = not self.lease
        with ExitStack() as held:
            broker = held.enter_context(self._connect(timeout))
            hello = {"version": kbs.VERSION, "tee": "sgx", "extra-params": {}}
            nonce = broker.request(kbs.AUTH_PATH, hello)["nonce"]
            finished("challenged")

            additional: dict[str, object] = {kbs.EXTENSION: self._claims(nonce)}
            if self._config["tpm"]:
                bound = kbs.tpm_qualifying_data(nonce, self._tee_pubkey)
                additional["tpm"] = runner.ask("tpm-quote", qualifying_data=b64(bound))
                finished("TPM quote")
            additional_text = json.dumps(additional)
            quote = sgx_quote(kbs.sgx_report_data(nonce, self._tee_pubkey, additional_text), runner)
            finished("SGX quote")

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
            if is_first and self.job is not None:
                self.order = json.loads(jwe.decrypt(grant["order"], self._key))
            self._credentials = broker.cookie, reply["token"]
            self._accept_lease(grant["lease"], nonce, began)
            runner.ask("lease", statement=grant["lease"])
            finished("verified")

            if self._fetch_secrets(broker, runner, grant["secrets"]):
                finished("secret released")
            if is_first:
                held.pop_all()
                self._kept.append(broker)

    def _claims(self, nonce: str) -> dict[str, object]:
        broker, lease, proof = self._broker, self.lease.get("id"), None
        # An attempt whose answer was lost may have begun the job, which only this key can resume.
        if self._has_asked and (subject := lease or self.job):
            held = kbs.possession_claims(broker, subject, nonce)
            proof = statements.sign(statements.POSSESSION, held, self._key)
        return {
            "version": kbs.EXTENSION_VERSION,
            "broker": broker,
            "agent": self._config["agent"]["name"],
            "secrets": [secret["name"] for secret in self._config["secrets"]],
            "job": self.job,
            "lease": lease,
            "proof": proof,
        }

    def _accept_lease(self, statement: str, nonce: str, began: float) -> None:
        try:
            lease = statements.verify(statements.LEASE, statement, self._statement_key)
        except ValueError as error:
            raise Refusal("impostor-broker", f"The lease is not the broker's: {error}.") from None
        if lease["nonce"] != nonce:
            raise Refusal("impostor-broker", "The lease answers another challenge.")
        self.lease, self.lease_began = lease, began

    def _fetch_secrets(
        self, broker: BrokerConnection, runner: RunnerLink, versions: dict[str, object]
    ) -> bool:
        """Fetch each secret once, and a file again when its version changes. A token never does."""
        held = self._secret_versions
        due = [
            secret
            for secret in self._config["secrets"]
            if secret["name"] not in held
            or (
                secret["file"]
                and not secret["relay"]
                and held[secret["name"]] != versions[secret["name"]]
            )
        ]
        for secret in due:
            if secret["relay"]:
                sealed = broker.request(kbs.RELAY_PATH, {"secret": secret["name"]})
            else:
                agent = self._config["agent"]["name"]
                sealed = broker.request(kbs.secret_path(agent, secret["name"]))
            value = jwe.decrypt(sealed, self._key)
            fingerprints.tell(runner, self._config, secret["name"], value)
            deliver(secret, value)
            held[secret["name"]] = versions[secret["name"]]
        return bool(due)


def _or_outage(exchange: Callable[[], _T]) -> _T:
    try:
        return exchange()
    except OSError as error:
        raise Outage(
            "broker-unreachable",
            f"The broker cannot be reached: {error.strerror or error}.",
            "Check that `enclave broker serve` is running at that address.",
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        # The type alone: a message could quote what was being parsed.
        raise Outage(
            "bad-reply",
            f"The broker or the runner gave an unusable reply ({type(error).__name__}).",
            "Use the same release of enclave-runner on both.",
        ) from None


def _step_timer(runner: RunnerLink) -> Callable[[str], None]:
    last = time.monotonic()

    def finished(step: str) -> None:
        nonlocal last
        began, last = last, time.monotonic()
        runner.tell("step", name=step, seconds=last - began)

    return finished
