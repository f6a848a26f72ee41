"""A second kind of TEE needs a verifier, a source of collateral, and a row in `TEES`."""

import hashlib
import json
import re
from datetime import UTC, datetime
from typing import ClassVar

import msgspec
import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from attest.base.documents import Key, number
from attest.broker import Simulation, init_broker, open_broker, serve
from attest.broker.store.platforms import SOURCE_LABEL
from attest.collateral.cache import Source
from attest.errors import BadInput, Refused
from attest.evidence.verifier import Claims, Finding, Verifier
from attest.policy import parse_policy
from attest.receipts import verify_receipt
from attest.tees import TEES, Tee
from attest.tokens import TokenVerifier
from attest.wire import kbs
from attest.wire.encoding import unb64, unb64url
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import (
    AGENT,
    HELLO,
    MEASUREMENT,
    VALUE,
    Clock,
    Guest,
    HttpError,
    Machine,
    Site,
    grant,
    refused,
)
from tests.attest.broker.runs.support import last_word
from tests.postgres import on_chosen_store

VENDOR, CHIP = Ed25519PrivateKey.generate(), "c4" * 16
POLICY = f"""format = 1
[[grant]]
agent = "{AGENT}"
tee = "toy"
measurements = ["{MEASUREMENT}"]
min_firmware = 7
secrets = ["key"]
audiences = ["billing"]
tpm = false
"""


class Report(msgspec.Struct, frozen=True):
    measurement: str
    data: bytes
    chip: str
    firmware: int | None

    family = "toy chips"
    certified = datetime.min.replace(tzinfo=UTC)

    @property
    def platform_digest(self):
        return hashlib.sha256(f"{self.chip} {self.firmware}".encode()).digest()


class RevocationList(msgspec.Struct, frozen=True):
    chips: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data):
        return msgspec.json.decode(data, type=cls)

    def to_json(self):
        return msgspec.json.encode(self)


class ToyVerifier(Verifier):
    """Evidence is a signature by the vendor's key, and then a report."""

    vendor = "Toys Ltd"
    vendor_root = VENDOR.public_key().public_bytes_raw()
    collateral_type = RevocationList
    policy_keys: ClassVar = {"min_firmware": Key(number(0, 99), "The oldest firmware allowed.")}

    def parse(self, evidence):
        try:
            return msgspec.json.decode(evidence[64:], type=Report)
        except ValueError:
            raise Refused("malformed-quote", "This is not a toy's report.") from None

    def _appraise(self, evidence, collateral, at):
        try:
            Ed25519PublicKey.from_public_bytes(self.root).verify(evidence[:64], evidence[64:])
        except InvalidSignature:
            raise Refused("bad-signature", "The vendor did not sign the report.") from None
        if (report := self.parse(evidence)).chip in collateral.chips:
            raise Refused("revoked-platform", "The vendor has revoked the chip.")
        return Claims(
            measurement=report.measurement,
            report_data=report.data,
            ppid=report.chip,
            tcb_status="UpToDate",
            own={} if report.firmware is None else {"firmware": report.firmware},
            report=report,
        )

    @classmethod
    def judge(cls, key, wanted, claims):
        found = claims.get("firmware", -1)
        detail = f"The firmware is {found}; the grant wants {wanted}."
        return Finding(key, found >= wanted, detail, "old-firmware", "Update it.")


class StoredList:
    """The revocation list, in the storage that the broker gives this TEE."""

    def __init__(self, storage, root, source, proxy):
        self.storage = storage

    async def get(self, quote, at):
        return RevocationList.from_json(await self.storage.get("revoked") or b"{}")

    def at_hand(self, quote, at):
        return None

    def former(self, quote):
        return []

    async def refresh(self, at):
        return []

    def reloaded(self):
        return self


class Chip:
    def __init__(self, key=VENDOR):
        self.key = key

    def quote(self, *, mrenclave, report_data, firmware=7):
        report = msgspec.json.encode(Report(mrenclave.hex(), report_data, CHIP, firmware))
        return self.key.sign(report) + report


class ToyGuest(Guest):
    def __init__(self, site, key=VENDOR):
        super().__init__(site.server.address, site.broker.identity, Machine("", 0, 0, Chip(key)))

    async def challenge(self):
        self.nonce = (await self.ask(kbs.AUTH_PATH, HELLO | {"tee": "toy"}))["nonce"]

    def evidence(self, **lies):
        return super().evidence(tpm=False, **lies)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(TEES, "toy", Tee(ToyVerifier, StoredList))


@pytest.fixture(params=["hardware"])
async def toy_site(request, sqlite_folder, machine):
    """A broker for hardware or, simulated, with the SGX root of `machine` and the toy's."""
    folder, simulation = on_chosen_store(sqlite_folder.with_name("toy")), None
    if request.param == "simulated":
        sgx, roots = load_vendor(sqlite_folder), {"toy": ToyVerifier.vendor_root}
        simulation = Simulation(sgx.root, sgx.collateral(), sgx.root, other_roots=roots)
    init_broker(folder, simulation=simulation)
    async with open_broker(folder) as broker, serve(broker, ("127.0.0.1", 0)) as server:
        await broker.set_secret(AGENT, "key", VALUE)
        await broker.set_policy(POLICY)
        if not simulation:
            await broker.confirm_platforms([f"{CHIP}@toy"])
        yield Site(folder, broker, server, Clock(), machine)


async def test_a_whole_run_from_lease_to_receipt(toy_site):
    broker, guest = toy_site.broker, ToyGuest(toy_site)
    await guest.attest(firmware=8)
    assert await guest.secret() == VALUE
    await guest.attest(firmware=8)
    keys, token = await broker.token_keys(), await guest.token_for("billing")
    service = {"issuer": toy_site.server.issuer, "audience": "billing"}
    with pytest.raises(Refused, match="evidence of the TEE 'toy'"):
        TokenVerifier(keys, **service).verify(token)
    agent = TokenVerifier(keys, **service, tees=["toy"]).verify(token)
    assert (agent.tee, agent.claims, agent.mrsigner) == ("toy", {"firmware": 8}, None)

    await guest.ask(kbs.CLOSE_PATH, last_word(guest))
    receipt = await broker.receipt(guest.lease["id"])
    verified = verify_receipt(receipt, broker.identity)
    assert (verified.simulated, verified.quote.firmware) == (False, 8)
    other = Ed25519PrivateKey.generate().public_key().public_bytes_raw()
    with refused("bad-signature"):
        verify_receipt(receipt, broker.identity, root=other)
    del TEES["toy"]
    with refused("unsupported-tee"):
        verify_receipt(receipt, broker.identity)
    TEES["toy"] = Tee(ToyVerifier, StoredList)


@pytest.mark.parametrize(
    ("lie", "code"),
    [
        ({"firmware": 6}, "old-firmware"),
        ({"firmware": None}, "old-firmware"),
        ({"measurement": "b2" * 32}, "measurement-mismatch"),
        ({"platform": Chip(Ed25519PrivateKey.generate())}, "bad-signature"),
    ],
)
async def test_each_fault_has_its_reason(toy_site, lie, code):
    with refused(code):
        await ToyGuest(toy_site).attest(**lie)
    assert (await toy_site.records())[-1]["refusal"]["code"] == code


async def test_only_the_owner_learns_what_the_key_demands(toy_site):
    with pytest.raises(Refused, match="The policy refuses this run"):
        await ToyGuest(toy_site).attest(firmware=6)
    _, decision = await toy_site.broker.explain()
    assert decision.refusal.detail == "The firmware is 6; the grant wants 7."


async def test_evidence_for_another_nonce_is_refused(toy_site):
    guest = ToyGuest(toy_site)
    await guest.challenge()
    old = guest.evidence()
    await guest.challenge()
    old["runtime-data"]["nonce"] = guest.nonce
    with refused("binding-mismatch"):
        await guest.submit(old)


async def test_a_session_cannot_change_its_tee(toy_site):
    guest = ToyGuest(toy_site)
    await Guest.challenge(guest)
    guest.cookie += "@toy"
    with refused("unknown-session"):
        await guest.submit(guest.evidence())


async def test_the_chip_needs_confirming_and_the_vendor_can_revoke_it(toy_site):
    broker, guest = toy_site.broker, ToyGuest(toy_site)
    await guest.attest()
    await broker.remove_platforms([f"{CHIP}@toy"])
    with refused("unconfirmed-platform", f"TOY platform {CHIP}"):
        await guest.secret()
    source = await broker.core.store.read(lambda db: broker.core.collateral_of(db, "toy"))
    assert await source.storage.put("revoked", json.dumps({"chips": [CHIP]}).encode(), {})
    with refused("revoked-platform"):
        await guest.secret()
    assert await broker.collateral() == []  # Intel's cache does not see that row


@pytest.mark.parametrize("toy_site", ["simulated"], indirect=True)
async def test_a_grant_is_for_one_tee(toy_site):
    with refused("measurement-mismatch"):
        await toy_site.running(tpm=False)
    await ToyGuest(toy_site).attest()
    await toy_site.broker.allow(grant(tpm=False), only=True)
    await toy_site.running(tpm=False)
    with refused("measurement-mismatch"):
        await ToyGuest(toy_site).attest()


async def test_a_simulated_broker_never_takes_the_vendors_root(site):
    await site.broker.set_policy(POLICY)
    with refused("unsupported-tee"):
        await ToyGuest(site).attest()


async def test_a_key_with_no_rule_or_a_rule_that_fails_denies(toy_site, monkeypatch):
    monkeypatch.delattr(ToyVerifier, "judge")
    with refused("unknown-key"):
        await ToyGuest(toy_site).attest()
    monkeypatch.setattr(Verifier, "judge", lambda *_: 1 / 0)
    with pytest.raises(HttpError, match="internal-error"):
        await ToyGuest(toy_site).attest()
    assert await toy_site.broker.leases() == []


async def test_allow_carries_the_key_over_to_a_rebuilt_agent(toy_site):
    rebuilt = grant(tee="toy", tpm=False, measurements=("b2" * 32,))
    allowed = await toy_site.broker.allow(rebuilt)
    assert allowed.carried == [*allowed.grant.terms]
    assert parse_policy(await toy_site.broker.policy()).grants[-1].terms == {"min_firmware": 7}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('tee = "toy"', "", "min_firmware.*Unknown key"),
        ("min_firmware", "min_svn", "min_svn.*Unknown key"),
        ("= 7", "= 100", "out of range"),
        ('"toy"', '"cca"', "not a choice"),
        ('"toy"', "[]", "Expected text"),
    ],
)
def test_each_tee_has_its_own_keys(old, new, words):
    with pytest.raises(BadInput, match=words):
        parse_policy(POLICY.replace(old, new))


async def test_nothing_of_an_sgx_run_names_a_tee(site):
    """So the bytes that are stored and sent are those that earlier releases read."""
    guest = await site.running()
    await guest.ask(kbs.CLOSE_PATH, last_word(guest))
    sql = "SELECT content FROM leases UNION SELECT opening FROM runs"
    stored = [text for (text,) in await site.broker.core.store.read(lambda db: db.all(sql))]
    payload = json.loads(await site.broker.receipt(guest.lease["id"]))["payload"]
    sent = [unb64(payload).decode(), unb64url(guest.token.split(".")[1]).decode()]
    assert [re.findall('"(?:tee|claims)":', text) for text in (*stored, *sent)] == [[]] * 4
    assert ("@" in guest.cookie, "tee" in await site.broker.policy()) == (False, False)


async def test_allow_never_changes_a_tees_key_unasked(toy_site):
    looser = grant(tee="toy", tpm=False, measurements=("b2" * 32,), terms={"min_firmware": 1})
    with pytest.raises(Refused, match="they differ in `min_firmware`"):
        await toy_site.broker.allow(looser)
    assert (await toy_site.broker.allow(looser, override=["terms"])).grant.terms == looser.terms


async def test_a_job_is_for_the_tees_that_were_allowed_when_it_was_made(toy_site):
    broker, guest = toy_site.broker, ToyGuest(toy_site)
    await broker.set_policy(
        f'format = 1\n[[grant]]\nagent = "{AGENT}"\nmeasurements = ["{MEASUREMENT}"]\n'
    )
    guest.claims["job"] = (await broker.create_job(AGENT)).id
    await broker.set_policy(POLICY)
    with refused("job-mismatch"):
        await guest.attest()
    guest.claims["job"] = (await broker.create_job(AGENT)).id
    await guest.attest()
    assert await guest.secret() == VALUE


async def test_no_other_tee_is_given_intels_source(toy_site, monkeypatch):
    given = []
    opening = Tee(ToyVerifier, lambda *arguments: given.append(arguments[2]))
    monkeypatch.setitem(TEES, "toy", opening)
    core, intel = toy_site.broker.core, Source(url="https://pccs.example", api_key="key")
    await core.store.write(lambda db: core.master.put(db, SOURCE_LABEL, msgspec.json.encode(intel)))
    await core.store.read(lambda db: core.collateral_of(db, "toy"))
    assert given == [Source()]
