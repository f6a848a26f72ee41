"""Result tokens: EAT Attestation Results, as JWTs. attest.tokens reads them."""

import math
import os

import jwt
import msgspec

from attest.broker.core import Core, pick
from attest.broker.store.access import key_set
from attest.broker.store.leases import Lease
from attest.broker.store.schema import Queries
from attest.broker.token_key import TOKEN_LIFETIME
from attest.errors import Refused
from attest.evidence.verifier import NOT_RATED
from attest.policy import Facts
from attest.policy.model import BROKER_AUDIENCE
from attest.tees import TEES
from attest.tokens import CLAIM, EAR_PROFILE, TokenVerifier

# Trustworthiness claims, from draft-ietf-rats-ar4si. 2 to 31 affirm, and 32 to 95 warn.
_NO_CLAIM = 0
_AFFIRMED = 2
_KNOWN_VULNERABILITIES = 32


def lease_of_token(core: Core, db: Queries, token: str) -> str:
    """The lease that a token of ours names. Any issuer will do, since replicas' may differ."""
    now = core.clock()
    try:
        issuer = str(jwt.decode(token, options={"verify_signature": False}).get("iss"))
    except (jwt.PyJWTError, ValueError, RecursionError):
        issuer = ""  # and the verifier says what is wrong
    verifier = TokenVerifier(
        key_set(db, now),
        issuer=issuer,
        audience=BROKER_AUDIENCE,
        simulated=core.identity.simulated,
        tees=TEES,
    )
    result = verifier.verify(token, at=now)
    if result.broker != core.fingerprint:
        raise Refused("bad-token", "Another broker issued this token.")
    return result.lease


def mint(core: Core, db: Queries, lease: Lease, issuer: str, audience: str) -> tuple[str, str]:
    """A token for a lease in good standing, and its `jti`."""
    settings, facts, now = core.settings(db), lease.facts, core.clock()
    simulated = core.identity.simulated
    token_id = os.urandom(16).hex()
    policy_id = f"policy:enclave-runner/{settings.policy_version}"
    claims = {
        "iss": issuer,
        "aud": audience,
        "sub": facts.agent,
        "jti": token_id,
        "iat": int(now),
        "exp": min(int(now) + TOKEN_LIFETIME, math.ceil(core.date_of(db, lease.expires))),
        "eat_profile": EAR_PROFILE,
        "ear.verifier-id": {"developer": "enclave-runner", "build": "enclave-runner broker"},
        "submods": {
            name: appraisal | {"ear.appraisal-policy-id": policy_id}
            for name, appraisal in _appraisals(facts, simulated=simulated).items()
        },
        CLAIM: {
            "broker": core.fingerprint,
            "simulated": simulated,
            **pick(facts, "agent", "measurement", "mrsigner", "product", "svn"),
            **pick(facts, "tcb_status", "advisories", "host"),
            "lease": lease.id,
            "attested": int(lease.renewed),
            **({"tee": facts.tee, "claims": facts.own_claims} if facts.named_tee else {}),
        },
    }
    return settings.token_key.sign(msgspec.json.encode(claims)), token_id


def _appraisals(facts: Facts, *, simulated: bool) -> dict[str, dict[str, object]]:
    """Named as Trustee names them: the enclave is cpu0, and the TPM cpu1."""
    current = facts.tcb_status in ("UpToDate", NOT_RATED) and not facts.advisories
    vectors = {
        "cpu0": {
            "hardware": _AFFIRMED if current else _KNOWN_VULNERABILITIES,
            "executables": _AFFIRMED,
            "runtime-opaque": _AFFIRMED,
        }
    }
    if facts.host:
        vectors["cpu1"] = {"instance-identity": _AFFIRMED}
    if simulated:  # a host can make a simulated platform say anything, so we vouch for nothing
        vectors = {name: dict.fromkeys(vector, _NO_CLAIM) for name, vector in vectors.items()}
    statuses = {_NO_CLAIM: "none", _AFFIRMED: "affirming", _KNOWN_VULNERABILITIES: "warning"}
    return {
        name: {"ear.status": statuses[max(vector.values())], "ear.trustworthiness-vector": vector}
        for name, vector in vectors.items()
    }
