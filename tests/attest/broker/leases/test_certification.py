import ssl
import time
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from attest.broker import open_broker, serve
from attest.broker.admin.backup import back_up, restore
from attest.broker.folder import init_broker
from attest.broker.leases import peers
from attest.errors import BadInput
from attest.policy.edit import grant_text
from attest.wire import certification, kbs
from attest.wire.keys import CURVE, from_jwk
from tests.attest.broker.harness import OTHER_MEASUREMENT, Clock, Site, grant, refused
from tests.attest.services.support import (
    INTAKE,
    NAME,
    SERVICE,
    Holder,
    client,
    enclave,
    handshake,
    intake,
    peer,
    service,
)
from tests.postgres import on_chosen_store

LOOPBACK = ("127.0.0.1", 0)


def extension(holder, kind):
    return holder.certificate.extensions.get_extension_for_class(kind).value


async def test_a_certificate_has_the_grants_names_and_usages_and_ends_with_the_lease(site):
    server, caller = await service(site, renew=10.0, lifetime=50.0), await intake(site)
    domain = f"spiffe://simulated-{site.broker.identity.fingerprint[:32]}"
    names = [each.value for each in extension(server, x509.SubjectAlternativeName)]
    assert names == [f"{domain}/agent/triage", "localhost", NAME]
    assert [*extension(server, x509.ExtendedKeyUsage)] == [ExtendedKeyUsageOID.SERVER_AUTH]
    assert [*extension(caller, x509.ExtendedKeyUsage)] == [ExtendedKeyUsageOID.CLIENT_AUTH]
    assert not extension(server, x509.BasicConstraints).ca
    assert "SIMULATED" in server.certificate.issuer.rfc4514_string()
    [lease] = [each for each in await site.broker.leases() if each.agent == "triage"]
    until = server.certificate.not_valid_after_utc.timestamp()
    assert lease.expires - 1.5 < until < lease.expires + 0.1  # the two clocks are read in turn

    site.clock.ahead = 20  # asking again without attesting again buys no time
    await server.certify()
    assert server.certificate.not_valid_after_utc.timestamp() == pytest.approx(until, abs=1)


async def test_a_certificate_ends_when_its_grant_does(site):
    ends = datetime.fromtimestamp(int(time.time()) + 100, UTC)
    assert (await service(site, expires=ends)).certificate.not_valid_after_utc == ends


async def test_agents_and_clients_know_each_other_by_separate_paths(site):
    server, caller = await service(site), await intake(site)
    seen = handshake(server.got.root, server.credential, caller.credential, name=None)
    assert server.got.caller(seen[0]).name == "agent:intake"
    assert server.got.admits(server.got.caller(seen[0]))
    assert caller.got.may_call(called := caller.got.caller(seen[1]))
    assert not caller.got.may_call(called._replace(name="client:triage"))

    namesake = peer(server, await client(site, "intake"))
    assert namesake.spiffe_id.endswith("/client/intake")
    assert not server.got.admits(namesake)


async def test_a_caller_cannot_serve_and_a_service_cannot_call_or_pose_as_the_broker(site):
    server, ops = await service(site), await client(site)
    root = await site.broker.services_root()
    for ends in [(ops, ops), ((await intake(site)).credential, ops), (server.credential,) * 2]:
        with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
            handshake(root, *ends, name=None)
    with pytest.raises(ssl.SSLCertVerificationError, match="local issuer"):
        handshake(site.broker.identity.ca, server.credential, ops, name=None)


async def test_nothing_is_certified_without_a_live_lease_and_a_grant(site):
    holder = Holder(await site.running())
    with refused("service-not-granted"):
        await holder.certify()
    await site.broker.allow(grant(**SERVICE))
    with refused("not-attested"):
        await site.guest().ask(certification.PATH, holder.request())
    with refused("malformed-request", "names"):
        await holder.certify(holder.request() | {"names": ["bank.example.com"]})
    await holder.certify()
    await site.broker.revoke_lease(holder.guest.lease["id"])
    with refused("lease-revoked"):
        await holder.certify()


async def test_a_clean_room_gets_no_lease_and_so_no_certificate(site):
    room = {"rooms": (OTHER_MEASUREMENT,), "measurements": (OTHER_MEASUREMENT,)}
    await site.broker.allow(grant(**SERVICE | room))
    holder = Holder(site.guest(), OTHER_MEASUREMENT)
    with refused("measurement-mismatch"):
        await holder.renew()
    with refused("not-attested"):
        await holder.certify(holder.request(lease="ab" * 16))


async def test_both_keys_must_sign_and_a_lease_has_one_tls_key(site):
    server, other = await service(site), ec.generate_private_key(CURVE)
    twin = Holder(await site.running())
    theirs = server.request()
    borrowed = certification.as_holder(
        {name: theirs[name] for name in ("key", "nonce", "key_proof")},
        site.broker.identity.fingerprint,
        twin.guest.lease["id"],
        lambda kind, claims: certification.statements.sign(kind, claims, twin.guest.key),
    )
    mine = twin.request()
    for request in (
        twin.request(lease_key=other),
        twin.request(lease=server.guest.lease["id"]),
        borrowed,
        mine | {"key": theirs["key"]},
        mine | {"key": mine["key"] | {"x": "AA"}},
        mine | {"holder_proof": mine["key_proof"]},
        mine | {"nonce": "other"},
    ):
        with refused("key-not-proved"):
            await twin.certify(request)
    with refused("tls-key-changed"):
        await server.certify(server.request(key=other))


async def test_an_earlier_answer_cannot_be_replayed(site):
    server, key = await service(site), from_jwk(site.broker.identity.statement_key)
    with pytest.raises(ValueError, match="another request"):
        certification.Certification(server.statement, key, server.request())


async def test_renewals_add_no_record_until_the_terms_change(site):
    server = await service(site)
    for _ in range(3):
        await server.renew()
    await site.broker.allow(grant(**SERVICE | {"names": (NAME,)}))
    await server.certify()
    records = [each["details"] for each in await site.records() if each["action"] == "certify"]
    assert [each["names"] for each in records] == [["localhost", NAME], [NAME]]
    assert records[0]["number"] == records[1]["number"]


async def test_no_agent_gets_anothers_name_a_relayed_hosts_or_the_brokers(site):
    server = await service(site)
    with pytest.raises(BadInput, match="is the agent triage's"):
        await site.broker.allow(grant(**INTAKE, names=(NAME.upper(),)))
    with pytest.raises(BadInput, match="the broker's own"):
        await site.broker.allow(grant(names=(kbs.BROKER_NAME,)))
    relay = f'[grant.relay.key]\nhost = "{NAME}"\nallow = ["GET /"]\n'
    other = grant_text(grant(**INTAKE | {"secrets": ("key",)})) + relay
    with pytest.raises(BadInput, match="no agent may answer as it"):
        await site.broker.set_policy(await site.broker.policy() + other)
    async with serve(site.broker, LOOPBACK, public_url=f"https://{NAME}") as named:
        server.guest.address = named.address
        with refused("name-reserved"):
            await server.certify()


async def _withdraw_calls(site, _):
    await site.broker.allow(grant(**INTAKE, calls=("ledger",)))


async def _strike_from_callers(site, _):
    await site.broker.allow(grant(**SERVICE | {"callers": ("client:ops",)}))


async def _sweep(site, caller):
    await site.broker.revoke_lease(caller.guest.lease["id"])
    site.clock.ahead = 4000
    await site.broker.tidy()
    assert not await site.broker.core.store.read(
        lambda db: db.all("SELECT 1 FROM certified WHERE lease = ?", caller.guest.lease["id"])
    )


SHUT_OUT = {
    "lease": lambda site, caller: site.broker.revoke_lease(caller.guest.lease["id"]),
    "measurement": lambda site, _: site.broker.revoke("measurement", OTHER_MEASUREMENT),
    "job": lambda site, caller: site.broker.revoke("job", caller.guest.claims["job"]),
    "finished": lambda _, caller: caller.guest.ask(kbs.FINISH_PATH, {}),
    "calls": _withdraw_calls,
    "callers": _strike_from_callers,
    "swept": _sweep,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", SHUT_OUT)
async def test_the_next_renewal_shuts_out_a_revoked_agent_and_nobody_else(site, how):
    server = await service(site, renew=5000.0, lifetime=9000.0)
    await site.broker.allow(grant(**INTAKE, calls=("triage",)))
    job = await site.broker.create_job("intake", measurement=OTHER_MEASUREMENT)
    caller = await intake(site, job=job.id)
    agent, ops = peer(server, caller.credential), peer(server, await client(site))
    assert server.got.admits(agent)  # it is newer than the last answer
    assert (await server.certify()).admits(agent)
    await SHUT_OUT[how](site, caller)
    answer = await server.certify()
    assert (answer.admits(agent), answer.admits(ops)) == (False, True)


async def test_the_next_renewal_shuts_out_the_agents_of_a_revoked_host(site, unenrolled):
    await site.broker.allow(grant(**SERVICE, tpm=False), override=["tpm"])
    server = Holder(site.guest(unenrolled))
    await server.guest.attest(tpm=False)
    await server.certify()
    agent = peer(server, (await intake(site)).credential)
    assert (await server.certify()).admits(agent)
    await site.broker.revoke("host", "node-1")
    assert not (await server.certify()).admits(agent)


async def test_a_calling_agent_learns_at_its_next_renewal_that_a_service_is_revoked(site):
    server, caller = await service(site), await intake(site)
    seen = handshake(server.got.root, server.credential, caller.credential, name=None)
    called = caller.got.caller(seen[1])
    assert caller.got.may_call(called)
    await site.broker.revoke_lease(server.guest.lease["id"])
    assert not (await caller.certify()).may_call(called)


async def test_a_client_is_shut_out_by_name_by_number_or_by_expiry(site):
    server = await service(site)
    files = [await client(site), await client(site), await client(site, lifetime=20.0)]
    known = [peer(server, each) for each in files]

    async def admitted():
        return [*map((await server.certify()).admits, known)]

    assert await admitted() == [True, True, True]
    await site.broker.revoke_client("ops", known[0].number)
    site.clock.ahead = 30
    assert await admitted() == [False, True, False]
    assert await site.broker.revoke_client("ops") == [known[1].number]
    known.append(peer(server, await client(site)))  # the name can be given again
    assert await admitted() == [False, False, False, True]
    with pytest.raises(BadInput, match="no valid certificate"):
        await site.broker.revoke_client("opps")


async def test_callers_beyond_the_limit_are_shut_out_and_never_let_in(site, monkeypatch):
    monkeypatch.setattr(peers, "MAX_STANDING", 2)
    server = await service(site)
    callers = [(await intake(site)).credential, (await intake(site)).credential, await client(site)]
    answer = await server.certify()
    assert [answer.admits(peer(server, each)) for each in callers] == [True, False, True]


async def test_one_agents_crowd_of_leases_pushes_out_no_other_agent(site, monkeypatch):
    monkeypatch.setattr(peers, "MAX_STANDING", 2)
    server = await service(site, callers=("agent:intake", "agent:review"))
    callers = [await intake(site), await intake(site)]
    await site.broker.allow(grant(**INTAKE | {"agent": "review"}, calls=("triage",)))
    callers.append(Holder(site.guest(agent="review", secrets=[]), OTHER_MEASUREMENT))
    await callers[-1].renew()
    answer = await server.certify()
    assert [answer.admits(peer(server, each.credential)) for each in callers] == [True, False, True]


async def test_a_new_lease_is_no_way_round_a_grant_that_does_not_allow_the_call(site):
    server = await service(site)
    await site.broker.allow(grant(**INTAKE, calls=("ledger", "x" * 200)))
    caller = Holder(site.guest(agent="intake", secrets=[]), OTHER_MEASUREMENT)
    await caller.renew()  # it is newer than the service's last answer
    assert not server.got.admits(peer(server, caller.credential))
    assert server.got.admits(peer(server, (await intake(site)).credential))


async def test_a_peer_is_judged_once_however_often_it_is_listed(site, monkeypatch):
    server, judged = await service(site), []
    ends = datetime.fromtimestamp(int(time.time()) + 30, UTC)
    await site.broker.allow(grant(**INTAKE, calls=("triage",), expires=ends))
    agent = peer(server, (await intake(site)).credential)
    judge = peers.require_standing
    monkeypatch.setattr(peers, "require_standing", lambda *each: judged.append(1) or judge(*each))
    assert [(await server.certify()).admits(agent) for _ in range(3)] == [True] * 3
    assert len(judged) == 1
    site.clock.ahead = 31  # no verdict outlives its grant
    assert not (await server.certify()).admits(agent)


async def test_a_callers_certificate_and_standing_end_with_its_order(site):
    server = await service(site)
    await site.broker.allow(grant(**INTAKE, calls=("triage",)))
    order = await site.broker.create_order("intake", measurements=[OTHER_MEASUREMENT], lifetime=30)
    caller = await intake(site, job=order.id)
    assert caller.certificate.not_valid_after_utc.timestamp() <= time.time() + 31
    assert (await server.certify()).admits(agent := peer(server, caller.credential))
    site.clock.ahead = 32
    assert not (await server.certify()).admits(agent)


@pytest.mark.slow
async def test_a_restore_revives_no_client_that_was_revoked_since(
    site, tmp_path, monkeypatch, capsys
):
    await service(site)
    files = [await client(site), await client(site)]
    back_up(site.folder, tmp_path / "backup")
    leaked = (await site.broker.clients())[0].number
    await site.broker.revoke_client("ops", leaked)
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", str(site.folder / "master.key"))
    await restore(tmp_path / "backup", folder := tmp_path / "restored")
    async with open_broker(folder) as broker, serve(broker, LOOPBACK) as listening:
        server = await service(Site(None, broker, listening, Clock(), site.machine))
        assert [server.got.admits(peer(server, each)) for each in files] == [False, False]
        listed = await enclave(capsys, "broker", "client", "list", "--dir", folder)
        assert listed[1].count("suspended") == 2
        await broker.revoke_client("ops", leaked)
        code, said = await enclave(capsys, "broker", "client", "resume", "ops", "--dir", folder)
        assert (code, "Resumed 1" in said) == (0, True)
        await server.certify()
        assert [server.got.admits(peer(server, each)) for each in files] == [False, True]
        with pytest.raises(BadInput, match="no suspended certificate"):
            await broker.resume_client("ops")


@pytest.mark.slow
async def test_a_restore_keeps_the_root_and_shuts_out_the_clients_that_it_never_knew(
    site, tmp_path, monkeypatch
):
    await service(site)
    known = await client(site)
    back_up(site.folder, tmp_path / "backup")
    unknown, root = await client(site), await site.broker.services_root()
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", str(site.folder / "master.key"))
    await restore(tmp_path / "backup", tmp_path / "restored")
    async with open_broker(tmp_path / "restored") as broker, serve(broker, LOOPBACK) as listening:
        await broker.resume_client("ops")
        server = await service(Site(None, broker, listening, Clock(), site.machine))
        assert server.got.root == root
        assert [server.got.admits(peer(server, each)) for each in (known, unknown)] == [True, False]


async def test_replicas_share_the_root_the_numbers_and_the_revocations(site):
    server = await service(site)
    ops = peer(server, await client(site))
    async with open_broker(site.folder) as replica, serve(replica, LOOPBACK) as listening:
        await site.broker.revoke_client("ops")
        root, server.guest.address = server.got.root, listening.address
        answer = await server.certify()
        assert (answer.root, answer.admits(ops)) == (root, False)


@pytest.mark.slow
async def test_a_hardware_brokers_root_shares_nothing_with_a_simulated_ones(site, tmp_path):
    identity = init_broker(tmp_path / "hardware", simulation=None)
    async with open_broker(on_chosen_store(tmp_path / "hardware")) as broker:
        root, issued = await broker.services_root(), (await broker.add_client("ops")).issued
    assert issued.spiffe_id == f"spiffe://hardware-{identity.fingerprint[:32]}/client/ops"
    assert "SIMULATED" not in x509.load_pem_x509_certificate(root.encode()).subject.rfc4514_string()
    with pytest.raises(ssl.SSLCertVerificationError, match="local issuer"):
        handshake(root, (await service(site)).credential, await client(site))


@pytest.mark.slow
async def test_only_a_copy_of_a_simulated_store_lists_no_peers(sqlite_folder, tmp_path):
    init_broker(hardware := tmp_path / "hardware", simulation=None)
    for folder, scratch, lists in [
        (sqlite_folder, True, False),
        (sqlite_folder, False, True),
        (hardware, True, True),
    ]:
        async with open_broker(folder, scratch=scratch) as broker:
            assert broker.core.knows_every_caller == lists
