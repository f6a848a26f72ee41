"""From an attester's bytes to facts. Nothing here decides what the facts are good for."""

import hmac

import msgspec

from attest.broker.appraisal import Sample
from attest.broker.core import Core
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.errors import Refused
from attest.evidence import binding
from attest.evidence.messages import Attestation, TpmEvidence, Wish, decode
from attest.policy import Facts, TpmFacts
from attest.wire import jwe, kbs, statements
from attest.wire.keys import from_jwk


class VerifiedEnclave(msgspec.Struct, frozen=True):
    """A genuine enclave sent this, to this broker, in answer to this challenge."""

    facts: Facts  # with no TPM yet
    wish: Wish
    key: dict[str, str]
    holds_key: bool  # it signed this challenge with that key, which a renewal must
    sample: Sample
    unverified_tpm: TpmEvidence | None
    additional_evidence: str  # as the quote covers it


class Appraiser:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def enclave(self, body: bytes, nonce: str) -> VerifiedEnclave:
        request = decode(body, Attestation)
        key, evidence = request.runtime_data.tee_pubkey, request.tee_evidence
        additional = binding.read_additional(evidence.additional_evidence)
        wish = additional.wish

        # 1. The answer is to this session's challenge, and names a key that we can encrypt to.
        if not hmac.compare_digest(request.runtime_data.nonce, nonce):
            raise Refused("nonce-mismatch", "The evidence answers another session's nonce.")
        _require_usable(key)

        # 2. The quote comes from an unrevoked platform under our root, and no debug enclave.
        raw = evidence.primary_evidence.quote
        quote, sample = await self._core.platforms.verify(raw, self._core.now())

        # 3. It covers the nonce (no replay), the key (no swap) and all the additional evidence.
        binding.require_binding(quote, nonce, key, evidence.additional_evidence)

        # 4. The enclave meant it for us, so that another broker cannot pass it on.
        binding.require_addressed_to(self._core.fingerprint, additional)
        facts = Facts(
            agent=wish.agent,
            secrets=wish.secrets,
            job=wish.job,
            measurement=quote.mrenclave,
            mrsigner=quote.mrsigner,
            product=quote.isv_prod_id,
            svn=quote.isv_svn,
            ppid=quote.ppid,
        )
        holds_key, text = _holds(key, wish, nonce), evidence.additional_evidence
        return VerifiedEnclave(
            quote.rate(facts), wish, key, holds_key, sample, additional.tpm, text
        )

    async def with_tpm(self, enclave: VerifiedEnclave, nonce: str) -> Facts:
        if (evidence := enclave.unverified_tpm) is None:
            return enclave.facts
        # 5. The key that checks the TPM's quote is, byte for byte, one that was enrolled.
        ak = digest(evidence.ak_public)
        hosts = await self._core.store.read(lambda db: find_hosts(db, ak=ak))
        # 6. That quote covers the same nonce and key, and the PCR values that came with it.
        tpm = _tpm_facts(evidence, hosts[0], nonce, enclave.key) if hosts else TpmFacts()
        return msgspec.structs.replace(enclave.facts, tpm=tpm)


def _require_usable(key: dict[str, str]) -> None:
    try:
        if jwe.tee_pubkey(from_jwk(key)) != key:
            raise ValueError(f"it must have just crv, kty, x, y and alg {jwe.ALGORITHM}")
    except ValueError as error:
        raise Refused("unusable-key", f"The tee-pubkey cannot be used: {error}.") from None


def _holds(key: dict[str, str], wish: Wish, nonce: str) -> bool:
    if (held := wish.lease or wish.job) is None or wish.proof is None:
        return False
    try:
        signed = statements.verify(statements.POSSESSION, wish.proof, from_jwk(key))
    except ValueError:
        return False
    return signed == kbs.possession_claims(wish.broker, held, nonce)


def _tpm_facts(evidence: TpmEvidence, host: Host, nonce: str, key: dict[str, str]) -> TpmFacts:
    quote = binding.verify_bound_tpm(evidence, nonce, key)
    return TpmFacts(
        host=host.name,
        approved=host.approved,
        ppid=host.ppid,
        pcrs={index: value.hex() for index, value in quote.pcrs.get("sha256", {}).items()},
        secure_boot=quote.secure_boot,
    )
