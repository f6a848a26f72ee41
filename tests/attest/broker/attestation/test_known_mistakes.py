"""Mistakes that other key services and verifiers have shipped, each staged against this one."""

import ssl

import msgspec
import pytest

from attest.broker import init_broker, open_broker, serve
from attest.broker.admin.base import OPERATIONS
from attest.client import connection
from attest.client.joining import JoinToken
from attest.evidence.messages import (
    ACTIVATE_PATH,
    ADMIN_PATH,
    ENROL_PATH,
    Activation,
    Application,
    CredentialChallenge,
    Enrolled,
)
from attest.wire import kbs
from attest.wire.encoding import b64, unb64
from enclave.host.tpm.enrolment import activate
from tests.attest.broker.harness import HELLO, VALUE, Guest, HttpError, Wire, grant, pinned, refused


async def host_names(site):
    return [host.name for host in await site.broker.hosts()]


async def test_keylime_cve_2021_3406_the_ek_must_be_the_certified_one(site, machine, unenrolled):
    borrowed = {"ek_certificate": machine.keys.ek_certificate, "ek_chain": machine.keys.ek_chain}
    with refused("ek-mismatch"):
        await unenrolled.enrol(site.server.url, await site.broker.join_token(), **borrowed)


async def test_keylime_cve_2022_1053_the_ak_that_is_checked_is_the_one_used(
    site, machine, unenrolled
):
    guest = site.guest()
    await guest.challenge()
    forged = guest.tpm_evidence(unenrolled) | {"ak_public": guest.tpm_evidence()["ak_public"]}
    with refused("tpm-signature"):
        await guest.submit(guest.evidence(tpm=forged))

    # At enrolment too: activate one key, and then name another.
    await site.broker.remove_host("node-1")
    token, keys = await site.broker.join_token(), unenrolled.keys
    honest = Application(
        token=token.token,
        name="node-2",
        ek_public=keys.ek_public,
        ek_certificate=keys.ek_certificate,
        ek_chain=keys.ek_chain,
        ak_public=keys.ak_public,
        ppid=None,
    )
    url, identity = site.server.url, token.identity
    challenge = await connection.call(url, identity, ENROL_PATH, honest, CredentialChallenge)
    secret = activate(unenrolled.tcti, keys, challenge.credential_blob, challenge.encrypted_secret)
    swapped = msgspec.structs.replace(honest, ak_public=machine.keys.ak_public)
    for application, code in [(swapped, "activation-failed"), (honest, "nonce-reused")]:
        with refused(code):
            proof = Activation(application, challenge.session, secret)
            await connection.call(url, identity, ACTIVATE_PATH, proof, Enrolled)
    assert await host_names(site) == []


@pytest.mark.parametrize("guess", [b"", bytes(32)])
async def test_keylime_cve_2023_38201_activation_cannot_be_bypassed(site, unenrolled, guess):
    token = await site.broker.join_token()
    with refused("activation-failed"):
        await unenrolled.enrol(site.server.url, token, activate=lambda *_: guess)
    assert await host_names(site) == ["node-1"]


@pytest.mark.parametrize("required", [True, False])
async def test_keylime_cve_2023_3674_a_bad_signature_refuses(site, required):
    await site.broker.allow(grant(tpm=required))
    guest = site.guest()
    await guest.challenge()
    tpm = guest.tpm_evidence()
    signature = bytearray(unb64(tpm["tpm_quote"]["signature"]))
    signature[-1] ^= 1
    tpm["tpm_quote"]["signature"] = b64(signature)
    with refused("tpm-signature"):
        await guest.submit(guest.evidence(tpm=tpm))
    assert await site.broker.leases() == []


async def test_keylime_cve_2022_3500_an_exception_leaves_no_one_attested(site, monkeypatch, caplog):
    def crash(*_, **__):
        raise RuntimeError(VALUE.decode())

    guest = await site.running()
    expiry = guest.lease["exp"]
    await guest.challenge()
    evidence = guest.evidence()
    with monkeypatch.context() as patch:
        patch.setattr("attest.evidence.binding.verify_tpm_quote", crash)
        with pytest.raises(HttpError, match="500"):
            await guest.submit(evidence)
        with pytest.raises(HttpError, match="500"):
            await site.running()
    with refused("nonce-reused"):
        await guest.submit(evidence)
    assert [lease.expires for lease in await site.broker.leases()] == [expiry]
    assert "Unexpected RuntimeError" in caplog.text
    assert VALUE.decode() not in caplog.text


async def test_keylime_cve_2026_6420_no_nonce_comes_twice(site):
    wire = await Wire.open(site.server.address, pinned(site.broker.identity))
    nonces = {(await wire.send(kbs.AUTH_PATH, HELLO))[2]["nonce"] for _ in range(200)}
    wire.close()
    assert len(nonces) == 200
    assert {len(unb64(nonce)) for nonce in nonces} == {32}


async def test_keylime_cve_2026_1709_no_admin_operation_works_without_a_credential(site):
    join_token, agent = await site.broker.join_token(), await site.running()
    wire = await Wire.open(site.server.admin_address, pinned(site.broker.identity))
    assert {"set_policy", "set_secret", "audit_page"} < OPERATIONS.keys()
    for bearer in (None, "", join_token.token, agent.token):
        headers = {} if bearer is None else {"Authorization": f"Bearer {bearer}"}
        for path, body in [("/metrics", None), *((f"{ADMIN_PATH}/{n}", {}) for n in OPERATIONS)]:
            status, _, reply = await wire.send(path, body, headers)
            assert (status, reply["code"]) == (401, "bad-credential")
    wire.close()


async def test_constellation_ghsa_r2h5_the_key_is_bound_into_each_quote(site):
    guest = site.guest()
    await guest.challenge()
    for_another_key = guest.tpm_evidence(pubkey=site.guest().pubkey)
    with refused("tpm-nonce"):
        await guest.submit(guest.evidence(tpm=for_another_key))

    # Nor does a stolen session help: the secret goes to the key in the quotes.
    await guest.attest()
    with pytest.raises(ValueError, match="another key"):
        await site.guest().secret(headers={"Cookie": guest.cookie})


async def test_trustee_cve_2025_61779_the_public_listener_has_no_admin_route(site):
    credential, before = await site.broker.add_credential("root"), await site.broker.policy()
    wire = await Wire.open(site.server.address, pinned(site.broker.identity))
    for path in (
        f"{ADMIN_PATH}/set_policy",
        "/kbs/v0/attestation-policy",
        "/kbs/v0/resource-policy",
        kbs.secret_path("triage", "key"),
    ):
        headers = {"Authorization": f"Bearer {credential.token}"}
        assert (await wire.send(path, {"text": "format = 1"}, headers))[0] == 404
    wire.close()
    assert await site.broker.policy() == before


async def test_trustee_issue_486_no_trusted_root_trusts_no_one(site, unenrolled):
    [fingerprint] = await site.broker.tpm_vendors()
    await site.broker.distrust_tpm_vendor(fingerprint)
    with refused("untrusted-ek", "No TPM vendor"):
        await unenrolled.enrol(site.server.url, await site.broker.join_token())


async def test_marblerun_ghsa_w7wm_the_broker_cannot_be_impersonated(site, unenrolled, tmp_path):
    init_broker(tmp_path / "impostor", simulation=None)
    genuine = site.broker.identity
    async with (
        open_broker(tmp_path / "impostor") as other,
        serve(other, ("127.0.0.1", 0)) as server,
    ):
        with pytest.raises(ssl.SSLCertVerificationError):
            await Guest(server.address, genuine, site.machine).attest()
        with refused("impostor-broker"):
            await unenrolled.enrol(server.url, JoinToken(identity=genuine, token="never-sent"))
        assert [entry.fields["action"] for entry in await other.audit_page()] == ["init"]
