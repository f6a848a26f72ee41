"""From an attester's bytes to facts. Nothing here decides what the facts are good for."""

import functools
import hmac

import msgspec
from cryptography.hazmat.primitives.serialization import load_der_public_key

from attest.broker.core import Core, digest
from attest.broker.hosts import Host, find_hosts
from attest.broker.messages import AdditionalEvidence, Attestation, TpmEvidence, Wish, decode
from attest.broker.platforms import Sample
from attest.errors import BadInput, Refused
from attest.policy import Facts, TpmFacts
from attest.tpm import verify_tpm_quote
from attest.wire import jwe, kbs, statements
from attest.wire.keys import from_jwk

_enrolled_key = functools.lru_cache(maxsize=1024)(load_der_public_key)


class VerifiedEnclave(msgspec.Struct, frozen=True):
    """A genuine enclave sent this, to this broker, in answer to this challenge."""

    facts: Facts  # with no TPM yet
    wish: Wish
    key: dict[str, str]
    holds_key: bool  # it signed this challenge with that key, which a renewal must
    sample: Sample
    unverified_tpm: TpmEvidence | None


class Appraiser:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def enclave(self, body: bytes, nonce: str) -> VerifiedEnclave:
        request = decode(body, Attestation)
        key, evidence = request.runtime_data.tee_pubkey, request.tee_evidence
        additional = decode(evidence.additional_evidence, AdditionalEvidence, "The added evidence")
        wish = additional.wish

        # 1. The answer is to this session's challenge, and names a key that we can encrypt to.
        if not hmac.compare_digest(request.runtime_data.nonce, nonce):
            raise Refused("nonce-mismatch", "The evidence answers another session's nonce.")
        _require_usable(key)

        # 2. The quote comes from an unrevoked platform under our root, and no debug enclave.
        raw = evidence.primary_evidence.quote
        quote, sample = await self._core.platforms.verify(raw, self._core.now())

        # 3. It covers the nonce (no replay), the key (no swap) and all the additional evidence.
        if quote.report_data != kbs.sgx_report_data(nonce, key, evidence.additional_evidence):
            raise Refused(
                "binding-mismatch",
                "The SGX quote does not cover this nonce, key and additional evidence.",
                "It was replayed, or one of them was changed on the way.",
            )

        # 4. The enclave meant it for us, so that another broker cannot pass it on.
        if wish.broker != self._core.fingerprint:
            raise Refused(
                "wrong-broker",
                f"The evidence is for broker {wish.broker}; this is {self._core.fingerprint}.",
                "Build the bundle with this broker's identity.json.",
            )
        facts = Facts(
            agent=wish.agent,
            secrets=wish.secrets,
            measurement=quote.mrenclave,
            mrsigner=quote.mrsigner,
            product=quote.isv_prod_id,
            svn=quote.isv_svn,
            tcb_status=quote.tcb_status,
            advisories=tuple(quote.advisory_ids),
            ppid=quote.ppid,
        )
        return VerifiedEnclave(facts, wish, key, _holds(key, wish, nonce), sample, additional.tpm)

    async def with_tpm(self, enclave: VerifiedEnclave, nonce: str) -> Facts:
        if (evidence := enclave.unverified_tpm) is None:
            return enclave.facts
        # 5. The key that checks the TPM's quote is, byte for byte, one that was enrolled.
        ak = digest(evidence.ak_public)
        hosts = await self._core.store.read(lambda db: find_hosts(db, ak=ak))
        # 6. That quote covers the same nonce and key, and the PCR values that came with it.
        bound = kbs.tpm_qualifying_data(nonce, enclave.key)
        tpm = _tpm_facts(evidence, hosts[0], bound) if hosts else TpmFacts()
        return msgspec.structs.replace(enclave.facts, tpm=tpm)


def _require_usable(key: dict[str, str]) -> None:
    try:
        if jwe.tee_pubkey(from_jwk(key)) != key:
            raise ValueError(f"it must have just crv, kty, x, y and alg {jwe.ALGORITHM}")
    except ValueError as error:
        raise Refused("unusable-key", f"The tee-pubkey cannot be used: {error}.") from None


def _holds(key: dict[str, str], wish: Wish, nonce: str) -> bool:
    if wish.lease is None or wish.proof is None:
        return False
    try:
        signed = statements.verify(statements.POSSESSION, wish.proof, from_jwk(key))
    except ValueError:
        return False
    return signed == kbs.possession_claims(wish.broker, wish.lease, nonce)


def _tpm_facts(evidence: TpmEvidence, host: Host, qualifying_data: bytes) -> TpmFacts:
    sent = evidence.tpm_quote
    try:
        quote = verify_tpm_quote(
            sent.message,
            sent.signature,
            ak=_enrolled_key(evidence.ak_public),
            nonce=qualifying_data,
            pcrs={"sha256": dict(enumerate(map(bytes.fromhex, sent.pcrs)))},
            event_log=evidence.event_log,
        )
    except BadInput as problem:
        raise Refused("malformed-tpm-evidence", problem.cause, problem.remedy) from None
    return TpmFacts(
        host=host.name,
        approved=host.approved,
        ppid=host.ppid,
        pcrs={index: value.hex() for index, value in quote.pcrs.get("sha256", {}).items()},
        secure_boot=quote.secure_boot,
    )
