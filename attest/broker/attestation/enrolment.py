"""Admitting a host: a join token, a trusted endorsement key, and proof that one TPM holds it.

The broker keeps nothing between the two steps. The secret that it wraps for the TPM is a MAC of
the whole application, so the keys that were checked are the keys that get enrolled.
"""

import hmac

import msgspec

from attest.broker.attestation.challenges import Challenge
from attest.broker.core import Core
from attest.broker.leases.holders import Caller
from attest.broker.store import hosts
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.revocations import require_unrevoked
from attest.broker.store.schema import Queries
from attest.errors import BadInput, Refused
from attest.evidence.messages import Activation, Application, CredentialChallenge, Enrolled, decode
from attest.tpm import TpmPublic, make_credential, verify_ek_certificate

_UNPROVEN = "The TPM did not prove that it holds both the endorsement and attestation keys."


class Registrar:
    """Runs the two steps of enrolment, and audits their refusals."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def begin(self, caller: Caller, body: bytes) -> CredentialChallenge:
        def work(db: Queries) -> CredentialChallenge:
            ek, ak = self._vet(db, application)
            key = self._core.settings(db).challenge_key
            challenge = Challenge.issue(key, self._core.lease_time(db))
            secret = _secret(key, challenge, application)
            return CredentialChallenge(challenge.session, *make_credential(ek, ak.name, secret))

        async with self._core.refusals.auditing("enrol", caller.peer):
            application = decode(body, Application)
            return await self._core.store.read(work)

    async def finish(self, caller: Caller, body: bytes) -> Enrolled:
        core = self._core

        def burn(db: Queries) -> bytes:
            key = core.settings(db).challenge_key
            challenge = Challenge.resume(key, activation.session)
            challenge.burn(db, core.lease_time(db))
            return _secret(key, challenge, application)

        async with core.refusals.auditing("enrol", caller.peer):
            activation = decode(body, Activation)
            application = activation.application
            await core.store.read(lambda db: self._require_token(db, application))
            if not hmac.compare_digest(await core.store.write(burn), activation.secret):
                raise Refused("activation-failed", _UNPROVEN)
            return await core.store.write(lambda db: self._admit(db, application, caller.peer))

    def _admit(self, db: Queries, application: Application, peer: str) -> Enrolled:
        ek_public, ak_public = self._vet(db, application)
        ek, ak, name = digest(ek_public.spki), digest(ak_public.spki), application.name
        known = find_hosts(db, name=name)
        was_approved = any(host.approved and host.ppid == application.ppid for host in known)
        is_certified = application.ek_certificate is not None
        approved = was_approved or (is_certified and not self._claims_a_grant(db, application))
        hosts.use_join_token(db, application.token)
        hosts.put_host(db, Host(name, ek, ak, application.ppid, approved, self._core.clock()))
        details = {"peer": peer, "ek": ek, "ak": ak, "ppid": application.ppid}
        outcome = {"approved": approved, "token": digest(application.token)[:16]}
        self._core.record(db, f"host:{name}", "enrol", details | outcome)
        return Enrolled(name, pending=not approved)

    def _claims_a_grant(self, db: Queries, application: Application) -> bool:
        """Whether the host has itself chosen a name to which the policy gives something."""
        grants = () if self._core.identity.simulated else self._core.settings(db).policy.grants
        is_granted = any(application.name in (grant.hosts or ()) for grant in grants)
        return is_granted and not self._require_token(db, application)

    def _vet(self, db: Queries, application: Application) -> tuple[TpmPublic, TpmPublic]:
        self._require_token(db, application)
        try:
            ek, ak = TpmPublic.parse(application.ek_public), TpmPublic.parse(application.ak_public)
            ek.require_endorsement_key()
            ak.require_attestation_key()
            if application.ek_certificate is not None:
                verify_ek_certificate(
                    application.ek_certificate,
                    roots=hosts.tpm_roots(db),
                    intermediates=application.ek_chain,
                    ek=ek,
                    at=self._core.now(),
                )
        except BadInput as problem:
            raise Refused("malformed-tpm-evidence", problem.cause, problem.remedy) from None
        _require_own_name(db, application, digest(ek.spki), digest(ak.spki))
        require_unrevoked(db, "platform", application.ppid)
        return ek, ak

    def _require_token(self, db: Queries, application: Application) -> bool:
        """Return whether the owner, in making the token, chose the host's name."""
        host = hosts.host_of_join_token(db, application.token, self._core.clock())
        if host not in (None, application.name):
            cause = f"The join token is for the host {host}."
            raise Refused("bad-join-token", cause, "Enrol by that name.")
        return host is not None


def _require_own_name(db: Queries, application: Application, ek: str, ak: str) -> None:
    """One TPM has one name, so that neither a grant nor a revocation can be evaded by renaming."""
    name = application.name
    require_unrevoked(db, "host", name)
    for host in [*find_hosts(db, ek=ek), *find_hosts(db, ak=ak), *find_hosts(db, name=name)]:
        require_unrevoked(db, "host", host.name)
        # A TPM may come back with another of its EKs. Only a genuine one proves that it has the AK.
        is_same = host.ek == ek or (host.ak == ak and application.ek_certificate is not None)
        if host.name != name or not is_same:
            clash = "Another TPM" if host.name == name else "This TPM"
            raise Refused(
                "host-name-taken",
                f"{clash} is already enrolled as {host.name}.",
                f"Change the name, or the owner runs `enclave broker hosts remove {host.name}`.",
            )


def _secret(key: bytes, challenge: Challenge, application: Application) -> bytes:
    bound = msgspec.json.encode([challenge.session, application])
    return hmac.digest(key, b"enrolment\0" + bound, "sha256")
