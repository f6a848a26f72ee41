"""From an attester's bytes to facts. Nothing here decides what the facts are good for."""

import hmac

import msgspec
from msgspec.structs import replace

from attest.broker.appraisal import Appraisal
from attest.broker.attestation.challenges import Challenge
from attest.broker.core import Core
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.evidence import binding
from attest.evidence.messages import Attestation, LeaseRequest, TpmEvidence, decode
from attest.evidence.verifier import CollateralSource
from attest.policy import Facts, TpmFacts
from attest.wire import jwe, kbs, statements
from attest.wire.keys import from_jwk


class VerifiedEnclave(msgspec.Struct, frozen=True):
    """A genuine enclave sent this, to this broker, in answer to this challenge."""

    facts: Facts  # with no TPM yet
    request: LeaseRequest
    key: dict[str, str]
    holds_key: bool  # it signed this challenge with that key, which a renewal must
    appraisal: Appraisal
    unverified_tpm: TpmEvidence | None
    claimed_host: Host | None  # the one that enrolled with the key which that evidence names
    additional_evidence: str  # as the quote covers it


async def verify_enclave(core: Core, body: bytes, challenge: Challenge) -> VerifiedEnclave:
    """Steps 1 to 4: what the TEE's evidence shows."""
    answer, nonce = decode(body, Attestation), challenge.nonce
    key, text = answer.runtime_data.tee_pubkey, answer.tee_evidence.additional_evidence
    additional = binding.read_additional(text)
    request, tpm = additional.request, additional.tpm

    # 1. The answer is to this session's challenge, and names a key that we can encrypt to.
    if not hmac.compare_digest(answer.runtime_data.nonce, nonce):
        raise Refused("nonce-mismatch", "The evidence answers another session's nonce.")
    try:
        if jwe.tee_pubkey(from_jwk(key)) != key:
            raise ValueError(f"it must have just crv, kty, x, y and alg {jwe.ALGORITHM}")
    except ValueError as error:
        raise Refused("unusable-key", f"The tee-pubkey cannot be used: {error}.") from None

    def look_up(db: Queries) -> tuple[CollateralSource, Host | None]:
        core.platforms.verifier(challenge.tee)  # another replica may have issued the challenge
        hosts = find_hosts(db, ak=digest(tpm.ak_public)) if tpm else []
        return core.collateral_of(db, challenge.tee), hosts[0] if hosts else None

    source, host = await core.store.read(look_up)

    # 2. The quote comes from an unrevoked platform under our root, and no debug enclave.
    # 3. It covers the nonce (no replay), the key (no swap) and all the additional evidence.
    quote, bound = answer.tee_evidence.primary_evidence.quote, kbs.tee_report_data(nonce, key, text)
    appraisal = await core.platforms.verify(challenge.tee, quote, bound, source, core.now())
    appraisal.claims.require_guest()

    # 4. The enclave meant it for us, so that another broker cannot pass it on.
    binding.require_addressed_to(core.fingerprint, additional)
    asked = Facts(agent=request.agent, secrets=request.secrets, job=request.job)
    facts = appraisal.rating.applied_to(asked.with_claims(challenge.tee, appraisal.claims))
    holds_key = _holds(key, request, nonce)
    return VerifiedEnclave(facts, request, key, holds_key, appraisal, tpm, host, text)


def facts_with_tpm(enclave: VerifiedEnclave, nonce: str) -> Facts:
    """Steps 5 and 6: the enclave's facts, with what its host's TPM shows."""
    if (evidence := enclave.unverified_tpm) is None:
        return enclave.facts
    # 5. The key that checks the TPM's quote is, byte for byte, one that was enrolled.
    if (host := enclave.claimed_host) is None:
        return replace(enclave.facts, tpm=TpmFacts())
    # 6. That quote covers the same nonce and key, and the PCR values that came with it.
    quote = binding.verify_bound_tpm(evidence, nonce, enclave.key)
    tpm = TpmFacts(
        host=host.name,
        approved=host.approved,
        ppid=host.ppid,
        pcrs={index: value.hex() for index, value in quote.pcrs.get("sha256", {}).items()},
        secure_boot=quote.secure_boot,
    )
    return replace(enclave.facts, tpm=tpm)


def _holds(key: dict[str, str], request: LeaseRequest, nonce: str) -> bool:
    if (held := request.lease or request.job) is None or request.proof is None:
        return False
    try:
        signed = statements.verify(statements.POSSESSION, request.proof, from_jwk(key))
    except ValueError:
        return False
    return signed == kbs.possession_claims(request.broker, held, nonce)
