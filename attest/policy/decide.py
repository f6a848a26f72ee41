"""The decision: a pure function of a policy, verified facts and a time.

Grants add up. A request passes when a grant for its agent holds, and each secret that it wants is
in a grant that holds. Every rule is written as what must be true, so that a missing claim denies.
"""

import bisect
import json
from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from attest.errors import Refused
from attest.evidence.verifier import CodeMatch, Finding, platform_name
from attest.policy.disclosure import REMEDIES, remedy_for, withhold
from attest.policy.model import ANY_PLATFORM, Facts, Grant, Policy, TpmFacts
from attest.tees import tee_named

_MAX_VALUES_SHOWN = 8
_MAX_REMEMBERED = 256
_NEVER = datetime.max.replace(tzinfo=UTC)


class GrantFindings(msgspec.Struct, frozen=True):
    """How one grant's rules came out."""

    number: int  # the grant's place in the file, from 1
    grant: Grant
    findings: tuple[Finding, ...]  # the first says whether the grant is for this code

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]


class Decision(msgspec.Struct, frozen=True):
    """The findings of each of the agent's grants, and the refusal if there is one."""

    grants: tuple[GrantFindings, ...]
    refusal: Finding | None

    def require(self) -> list[Grant]:
        """The grants that hold, of which there is at least one; or else raise Refused."""
        if self.refusal:
            raise Refused(self.refusal.code, self.refusal.detail, self.refusal.remedy)
        return [result.grant for result in self.grants if not result.failures]


def decide(
    policy: Policy, facts: Facts, at: datetime, confirmed: Container[str] | None = None
) -> Decision:
    """Apply a policy. With `confirmed`, a grant that names no platform admits only those."""
    results = tuple(
        GrantFindings(number, grant, tuple(_findings(grant, facts, at, confirmed)))
        for number, grant in enumerate(policy.grants, 1)
        if grant.agent == facts.agent
    )
    if (refusal := _refusal(results, facts)) and refusal.code in REMEDIES:
        refusal = msgspec.structs.replace(refusal, remedy=remedy_for(refusal.code, facts))
    return Decision(results, refusal)


class Decider:
    """One policy, and the platforms that are confirmed. It caches the decisions that allow."""

    def __init__(self, policy: Policy, confirmed: Container[str] | None = None) -> None:
        self._policy, self.confirmed = policy, confirmed
        self._expiries = sorted(grant.expires for grant in policy.grants if grant.expires)
        self._allowed: dict[tuple[bytes, int], tuple[list[Grant], datetime | None, datetime]] = {}

    def decide(self, facts: Facts, at: datetime) -> Decision:
        """Every finding, in words that are for the owner."""
        return decide(self._policy, facts, at, self.confirmed)

    def require(self, facts: Facts, at: datetime) -> list[Grant]:
        """The grants that hold, or else a refusal whose words the attester may hear."""
        # Time enters a decision only by which grants and graces have ended, and a job by being
        # there. A grace differs by platform, so each answer has the span in which none ends.
        alike = msgspec.structs.replace(facts, job="any") if facts.job else facts
        key = msgspec.msgpack.encode(alike), bisect.bisect_right(self._expiries, at)
        if known := self._allowed.get(key):
            grants, start, end = known
            if (start is None or start <= at) and at < end:
                return list(grants)
        try:
            grants = self.decide(facts, at).require()
        except Refused as refusal:
            raise withhold(refusal, facts) from None
        if len(self._allowed) >= _MAX_REMEMBERED:
            self._allowed.clear()
        ends = self._grace_ends(facts)
        start = max((end for end in ends if end <= at), default=None)
        self._allowed[key] = grants, start, min((end for end in ends if at < end), default=_NEVER)
        return list(grants)

    def grace_deadline(self, facts: Facts, at: datetime) -> datetime | None:
        """When facts that pass at `at` will be refused because a grace ends, if they will."""
        ahead = [end for end in self._grace_ends(facts) if at < end]
        if ahead and not self.decide(facts, at).refusal:
            for end in ahead:
                if self.decide(facts, end - timedelta.resolution).refusal:
                    return None  # a grant expires sooner
                if self.decide(facts, end).refusal:
                    return end
        return None

    def _grace_ends(self, facts: Facts) -> list[datetime]:
        if not facts.former_ratings:
            return []
        grants = (grant for grant in self._policy.grants if grant.agent == facts.agent)
        return sorted({end for each in grants if (end := each.grace_ends(facts.former_ratings))})


def knows_code(policy: Policy, facts: Facts) -> bool:
    """Whether a grant is for this agent's code, whatever else it asks."""
    return any(grant.agent == facts.agent and _names_code(grant, facts) for grant in policy.grants)


def _refusal(results: Sequence[GrantFindings], facts: Facts) -> Finding | None:
    if not results:
        cause = f"The policy has no grant for the agent {facts.agent}."
        return _finding("agent", False, cause, "no-grant")
    for_this_code = [result for result in results if result.findings[0].passed]
    if not for_this_code:
        return _code(facts, [result.grant for result in results], passed=False)
    for secret in facts.secrets:
        offering = [result for result in for_this_code if secret in result.grant.secrets]
        if not offering:
            cause = f"No grant gives the secret {facts.agent}/{secret} to this measurement."
            return _finding("secrets", False, cause, "secret-not-granted")
        if failure := _nearest_miss(offering):
            return failure
    return _nearest_miss(for_this_code)


def _nearest_miss(results: Sequence[GrantFindings]) -> Finding | None:
    failures = min((result.failures for result in results), key=len)
    return failures[0] if failures else None


def _finding(rule: str, passed: bool, detail: str, code: str) -> Finding:
    return Finding(rule, passed, detail, code, REMEDIES[code])


def _findings(
    grant: Grant, facts: Facts, at: datetime, confirmed: Container[str] | None
) -> Iterator[Finding]:
    yield _code(facts, [grant], passed=_names_code(grant, facts))
    if grant.expires is not None:
        detail = f"The grant's expiry is {grant.expires:%Y-%m-%d %H:%M:%S} UTC."
        yield _finding("expires", at < grant.expires, detail, "grant-expired")
    if grant.tee == facts.tee:  # or else the grant has failed already, by its code
        yield from _own_terms(grant, facts)
    if tee_named(grant.tee).verifier.rates_tcb:
        yield _rating(grant, facts, at)
    if grant.ppids is not None:
        detail = f"The platform's PPID is {facts.ppid}; the grant allows {_listed(grant.ppids)}."
        yield _finding("ppids", facts.ppid in grant.ppids, detail, "platform-not-allowed")
    yield from _host(grant, facts)
    if grant.job:
        detail = f"The grant requires a job, and the run names {'one' if facts.job else 'none'}."
        yield _finding("job", bool(facts.job), detail, "job-required")
    if grant.max_leases is not None:
        others, cap = facts.competing_leases, grant.max_leases
        detail = f"Other leases at the start: {others}; the cap is {cap}."
        yield _finding("max_leases", others is not None and others < cap, detail, "too-many-leases")
    # Last, so that a platform waits for the owner only once nothing else is wrong with its run.
    if confirmed is not None and grant.ppids is None and ANY_PLATFORM not in grant.waive:
        name = platform_name(facts.ppid, facts.tee)
        known = facts.ppid is not None and name in confirmed
        platform = f"{facts.tee.upper()} platform {facts.ppid}"
        yield Finding(
            "confirmed",
            known,
            f"The owner has {'' if known else 'not '}confirmed the {platform}.",
            "unconfirmed-platform",
            f"If it is the owner's, they run `enclave broker platforms confirm {name}`.",
        )


def _own_terms(grant: Grant, facts: Facts) -> Iterator[Finding]:
    verifier, terms = tee_named(grant.tee).verifier, grant.own_terms
    for key, wanted in terms.items():
        if key not in verifier.code_keys:
            yield verifier.judge(key, wanted, facts.own_claims)
    for key, *_ in verifier.lacking(terms):  # no file has such a grant, but a program may make one
        yield Finding(key, False, f"The grant sets no {key}.", "incomplete-grant", "Set it.")


def _names_code(grant: Grant, facts: Facts) -> bool:
    conditions = []
    if grant.measurements is not None:
        conditions.append(facts.measurement in grant.measurements)
    if match := _own_code(grant, facts):
        conditions.append(match.passed)
    is_room = facts.measurement in grant.rooms
    return grant.tee == facts.tee and bool(conditions) and all(conditions) and not is_room


def _own_code(grant: Grant, facts: Facts) -> CodeMatch | None:
    """The TEE's own way to name code, such as SGX's signer, if the grant uses it."""
    if grant.tee != facts.tee or not (terms := grant.own_terms):
        return None
    verifier = tee_named(grant.tee).verifier
    is_used = any(key in terms for key in verifier.code_keys)
    return verifier.match_code(terms, facts.own_claims) if is_used else None


def _code(facts: Facts, grants: Sequence[Grant], *, passed: bool) -> Finding:
    same_tee = [grant for grant in grants if grant.tee == facts.tee]
    allowed = [value for grant in same_tee for value in grant.measurements or ()]
    matches = [match for grant in same_tee if (match := _own_code(grant, facts))]
    seen = f"The enclave's measurement is {facts.measurement}"
    if matches:
        seen += f" ({matches[0].seen})"
    listed = _listed([*reversed(allowed), *(match.allowed for match in matches)])
    where = "" if len(same_tee) == len(grants) else f" on {facts.tee.upper()}"
    detail = f"{seen}; the policy allows {listed}{where}."
    return _finding("code", passed, detail, "measurement-mismatch")


def _rating(grant: Grant, facts: Facts, at: datetime) -> Finding:
    advisories = facts.advisories or ()
    passed, grace = grant.accepts(facts.tcb_status, facts.advisories), ""
    if not passed and (ends := grant.grace_ends(facts.former_ratings)):
        passed = at < ends
        grace = f" Its grace {'ends' if passed else 'ended'} at {ends:%Y-%m-%d %H:%M:%S} UTC."
    return Finding(
        "tcb",
        passed,
        f"The platform's TCB status is {facts.tcb_status} (advisories: {_listed(advisories)}); "
        f"the grant accepts {_listed(grant.tcb)} (advisories: {_listed(grant.advisories)})."
        + grace,
        "tcb-advisory" if facts.tcb_status in grant.tcb else "tcb-status",
        "Update the platform, or accept the risk in the grant with "
        f"tcb = {_extended(grant.tcb, [facts.tcb_status])} "
        f"and advisories = {_extended(grant.advisories, advisories)}.",
    )


def _host(grant: Grant, facts: Facts) -> Iterator[Finding]:
    tpm = facts.tpm or TpmFacts()
    if grant.tpm:
        yield _enrolment(facts.tpm)
    if grant.hosts is not None:
        detail = f"The host is {facts.host or 'unknown'}; the grant allows {_listed(grant.hosts)}."
        yield _finding("hosts", facts.host in grant.hosts, detail, "host-not-allowed")
    # A shared nonce does not show that a TPM and an enclave are in one machine. The pairing does.
    # A host enrols with its SGX platform, which says nothing of the VMs whose bytes it carries.
    if grant.paired or (tpm.ppid is not None and not tee_named(facts.tee).verifier.boot_keys):
        paired = tpm.ppid is not None and tpm.ppid == facts.ppid
        enrolled = f"the TPM was enrolled with {tpm.ppid or 'no platform'}"
        detail = f"The enclave is on platform {facts.ppid}; {enrolled}."
        yield _finding("paired", paired, detail, "unpaired-platform")
    for index, allowed in grant.pcrs.items():
        quoted = tpm.pcrs.get(index, "not quoted")
        detail = f"PCR {index} is {quoted}; the grant allows {_listed(allowed)}."
        yield _finding(f"pcrs.{index}", tpm.pcrs.get(index) in allowed, detail, "pcr-mismatch")
    if grant.tpm:
        changed = [str(index) for index in tpm.changed_pcrs if index in grant.steady_pcrs]
        detail = f"PCRs that changed since the lease began: {_listed(changed)}."
        yield _finding("steady_pcrs", not changed, detail, "pcr-changed")
    if grant.secure_boot:
        state = {True: "on", False: "off", None: "not shown by an event log"}[tpm.secure_boot]
        detail = f"Secure Boot is {state}."
        yield _finding("secure_boot", tpm.secure_boot is True, detail, "secure-boot")


def _enrolment(tpm: TpmFacts | None) -> Finding:
    if tpm is None:
        detail = "The grant requires a TPM quote, and the evidence has none."
        remedy = "Build with tpm = true under [attestation], or set tpm = false in the grant."
        return Finding("tpm", False, detail, "missing-tpm", remedy)
    if tpm.host is None:
        detail = "The TPM's attestation key is not enrolled with this broker."
        remedy = "Make a token with `enclave broker join-token`; run `enclave enrol` on the host."
        return Finding("tpm", False, detail, "unenrolled-tpm", remedy)
    state = "is enrolled" if tpm.approved else "awaits its owner's approval"
    remedy = "The owner checks its endorsement key, and runs `enclave broker hosts approve`."
    return Finding("tpm", tpm.approved, f"The host {tpm.host} {state}.", "unapproved-host", remedy)


def _listed(items: Sequence[str]) -> str:
    listed, more = ", ".join(items[:_MAX_VALUES_SHOWN]) or "none", len(items) - _MAX_VALUES_SHOWN
    return f"{listed} and {more} more" if more > 0 else listed


def _extended(accepted: Iterable[str], seen: Iterable[str | None]) -> str:
    return json.dumps(list(dict.fromkeys([*accepted, *filter(None, seen)])))
