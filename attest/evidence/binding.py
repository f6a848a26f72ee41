"""What ties two quotes to one challenge, key and broker. No I/O: an auditor runs this too."""

import functools

from cryptography.hazmat.primitives.serialization import load_der_public_key

from attest.errors import BadInput, Refused
from attest.evidence.messages import AdditionalEvidence, TpmEvidence, decode
from attest.tpm import VerifiedTpmQuote, verify_tpm_quote
from attest.tpm.batch import root_of
from attest.wire import kbs

_enrolled_key = functools.lru_cache(maxsize=1024)(load_der_public_key)


def read_additional(text: str) -> AdditionalEvidence:
    """Parse the text that a TEE's evidence covers beside the nonce and the key."""
    return decode(text, AdditionalEvidence, "The added evidence")


def require_addressed_to(broker: str, additional: AdditionalEvidence) -> None:
    """Raise Refused unless the enclave meant its evidence for this broker."""
    if additional.request.broker != broker:
        raise Refused(
            "wrong-broker",
            f"The evidence is for broker {additional.request.broker}; this is {broker}.",
            "Build the bundle with this broker's identity.json.",
        )


def verify_bound_tpm(evidence: TpmEvidence, nonce: str, key: dict[str, str]) -> VerifiedTpmQuote:
    """Check that the TPM quoted this nonce and key. The caller vouches for `ak_public`."""
    sent = evidence.tpm_quote
    try:
        return verify_tpm_quote(
            sent.message,
            sent.signature,
            ak=_enrolled_key(evidence.ak_public),
            nonce=root_of(kbs.tpm_qualifying_data(nonce, key), evidence.batch_path),
            pcrs=sent.bank,
            event_log=evidence.event_log,
        )
    except BadInput as problem:
        raise Refused("malformed-tpm-evidence", problem.cause, problem.remedy) from None
