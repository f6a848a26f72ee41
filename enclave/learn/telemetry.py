"""Uploads that a framework makes unasked. `learn` proposes to turn them off, not to allow them."""

from typing import NamedTuple

from msgspec.structs import replace

from attest.base.net.hosts import patterns_for
from enclave.learn.access import Access
from enclave.learn.changes import Proposal
from enclave.learn.observations import Observations, Request
from enclave.learn.relays import not_allowed


class _Upload(NamedTuple):
    what: str
    host: str
    path: str | None  # if the host serves the model too
    switch: str  # a variable that turns it off when it is `true`

    def covers(self, request: Request) -> bool:
        return request.host == self.host and self.path in (None, request.path)


_UPLOADS = (
    _Upload(
        "The OpenAI Agents SDK uploads each conversation as a trace",
        "api.openai.com",
        "/v1/traces/ingest",
        "OPENAI_AGENTS_DISABLE_TRACING",
    ),
    _Upload("CrewAI reports its use", "telemetry.crewai.com", None, "CREWAI_DISABLE_TELEMETRY"),
)


def without_telemetry(proposal: Proposal, access: Access, seen: Observations) -> Observations:
    """What the run did besides. An upload that the manifest allows is its owner's choice."""
    for upload in _UPLOADS:
        requests = set(filter(upload.covers, seen.requests))
        hosts = () if upload.path else (upload.host,)
        was_tried = requests or any(host in hosts for host, _ in (*seen.reached, *seen.unreached))
        if not was_tried or _is_allowed(upload, access, requests):
            continue
        seen = replace(
            seen,
            requests=seen.requests - requests,
            reached={peer for peer in seen.reached if peer[0] not in hosts},
            unreached={peer: why for peer, why in seen.unreached.items() if peer[0] not in hosts},
        )
        if upload.switch not in {*access.given.agent.env, *access.env}:
            proposal.set("agent.env", upload.switch, "true", upload.what)
        proposal.notes.append(
            f"{upload.what}, at {upload.host}{upload.path or ''}. No rule is proposed for that. "
            f"To keep it, write the rule yourself, and do not set {upload.switch}."
        )
    return seen


def _is_allowed(upload: _Upload, access: Access, requests: set[Request]) -> bool:
    if upload.path is None:
        return any(rule.host in patterns_for(upload.host) for rule in access.before.network)
    rules = (each.relay for each in access.before.secrets if each.relay)
    allowed = [pattern for rule in rules if rule.host == upload.host for pattern in rule.allow]
    return not not_allowed(requests, upload.host, allowed)
