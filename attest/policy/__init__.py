"""Who may have which secret: a TOML file, and a pure function that applies it."""

from attest.evidence.verifier import Finding
from attest.policy.decide import Decider, Decision, GrantFindings, decide, knows_code
from attest.policy.facts import Facts, TpmFacts
from attest.policy.grace import FormerRating
from attest.policy.model import Grant, Policy
from attest.policy.parse import MAX_POLICY_BYTES, load_policy_text, parse_policy

__all__ = [
    "MAX_POLICY_BYTES",
    "Decider",
    "Decision",
    "Facts",
    "Finding",
    "FormerRating",
    "Grant",
    "GrantFindings",
    "Policy",
    "TpmFacts",
    "decide",
    "knows_code",
    "load_policy_text",
    "parse_policy",
]
