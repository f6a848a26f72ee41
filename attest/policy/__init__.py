"""Who may have which secret: a TOML file, and a pure function that applies it."""

from attest.evidence.verifier import Finding
from attest.policy.decide import Decider, Decision, decide, knows_code
from attest.policy.model import Facts, FormerRating, Grant, Policy, TpmFacts
from attest.policy.parse import load_policy_text, parse_policy

__all__ = [
    "Decider",
    "Decision",
    "Facts",
    "Finding",
    "FormerRating",
    "Grant",
    "Policy",
    "TpmFacts",
    "decide",
    "knows_code",
    "load_policy_text",
    "parse_policy",
]
