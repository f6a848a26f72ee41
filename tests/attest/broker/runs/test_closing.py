"""What the broker countersigns, and what it will not."""

import asyncio
import json

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from attest.errors import BadInput, Unavailable
from attest.receipts import open_receipt
from attest.receipts.verifier import verify_receipt
from attest.wire import kbs
from attest.wire.encoding import b64
from attest.wire.keys import CURVE
from tests.attest.broker.harness import MEASUREMENT, grant, refused
from tests.attest.broker.runs.support import (
    MANIFEST,
    begin,
    begin_job,
    close,
    never_closed,
    receipt_of,
)
from tests.attest.relay.support import HOST


async def test_a_receipt_holds_the_first_evidence_and_what_the_broker_saw_since(stage):
    await stage.broker.set_policy("format = 1")
    version = await stage.broker.allow(grant(tpm=False))
    guest = await begin(stage)
    first_nonce = guest.nonce
    await guest.secret()
    await guest.attest(tpm=False)
    await close(guest, exit_status=3)
    data, identity = await stage.broker.receipt(guest.lease["id"]), stage.broker.identity
    receipt = open_receipt(data, identity)
    seen = receipt.observed
    assert (seen.measurement, seen.released, seen.job) == (MEASUREMENT, ("key",), None)
    assert (seen.evidence.nonce, seen.policy_version) == (first_nonce, version.version)
    assert seen.started < seen.last_attested <= seen.closed
    assert (receipt.asserted.exit_status, receipt.asserted.manifest) == (3, MANIFEST)
    with refused("lease-finished", "closed"):
        await guest.secret()
    verify_receipt(data, identity, root=stage.broker.core.sgx_root)


async def test_closing_again_is_harmless_and_another_statement_is_refused(stage):
    guest = await begin_job(stage)
    first = await asyncio.gather(close(guest), close(guest))
    await stage.stop()
    await stage.start()
    guest.address = stage.server.address
    assert {*first, await close(guest)} == {first[0]}
    with refused("already-closed"):
        await close(guest, exit_status=1)
    outcomes = [each.get("refusal", {}).get("code") for each in await stage.records("close")]
    assert outcomes == [None, "already-closed"]
    status = await stage.broker.job(guest.job)
    assert (status.state, status.exit_status) == ("closed", 0)


async def test_only_the_first_key_closes_its_own_run(stage):
    guest = await begin_job(stage)
    for lie in (
        {"key": ec.generate_private_key(CURVE)},
        {"lease": stage.holder.lease["id"]},
        {"job": None},
        {"broker": "0" * 64},
        {"exit_status": 256},
        {"outputs": {"/out": "no digest"}},
    ):
        with refused("bad-closing"):
            await close(guest, **lie)
    with refused("manifest-mismatch"):
        await close(guest, manifest="{}")
    with refused("malformed-request"):
        await guest.ask(kbs.CLOSE_PATH, b"[", {})
    with refused("not-closed"):
        await stage.broker.receipt(guest.job)
    await close(guest)


async def test_a_run_that_lost_its_lease_gets_no_receipt_and_is_listed(stage):
    broker = stage.broker
    await close(stage.holder)
    revoked, dropped, silent = [await begin_job(stage) for _ in range(3)]
    await broker.revoke_lease(revoked.lease["id"])
    with refused("lease-revoked"):
        await close(revoked)
    await broker.set_policy("format = 1")
    with refused("no-grant"):
        await close(dropped)
    assert await never_closed(broker) == {revoked.lease["id"]: "lease-revoked"}

    stage.clock.ahead += 301
    assert (await never_closed(broker))[silent.lease["id"]] == "lease-lapsed"
    stage.clock.ahead += 3600
    await broker.tidy()  # forgets the leases
    whys = ["lease-revoked", "no-grant", "lease-ended"]
    assert await never_closed(broker) == {
        guest.lease["id"]: why for guest, why in zip((revoked, dropped, silent), whys, strict=True)
    }
    for guest in (revoked, dropped, silent):
        with refused("never-closed"):
            await broker.receipt(guest.job)
        assert (await broker.job(guest.job)).state == "never-closed"
    with pytest.raises(BadInput, match="no such run"):
        await broker.receipt("0" * 32)


@pytest.mark.parametrize("sealed", [False, True])
async def test_a_receipt_lists_the_relayed_calls_up_to_the_close(stage, sealed):
    guest = await begin_job(stage, outputs={"/out": ["age1a"]} if sealed else {})
    assert await stage.outcome("DELETE", "/v1/chat") != 200
    assert await stage.outcome(data=b"hello") == 200
    # Before the relay has noted how that call ended.
    await close(guest, outputs={"/out": "cd" * 32} if sealed else {})
    assert await stage.outcome() == "lease-finished"
    denied, allowed = (await receipt_of(stage.broker, guest.job)).observed.calls
    assert (denied.method, denied.status, bool(denied.refusal)) == ("DELETE", None, True)
    assert (allowed.host, allowed.status, allowed.sent, allowed.received) == (HOST, 200, 5, 4)
    assert allowed.path == (None if sealed else "/v1/chat")


async def test_calls_beyond_the_list_are_counted(stage, monkeypatch):
    monkeypatch.setattr("attest.receipts.MAX_CALLS", 2)
    guest = await begin_job(stage)
    assert [await stage.outcome() for _ in range(3)] == [200] * 3
    await close(guest)
    seen = (await receipt_of(stage.broker, guest.job)).observed
    assert (len(seen.calls), seen.calls_unlisted) == (2, 1)


async def test_a_host_gets_the_receipt_only_with_the_countersignature(stage):
    guest = await begin_job(stage)
    proof = await close(guest)
    reply = await guest.ask(kbs.RECEIPT_PATH, {"countersignature": proof}, {})
    assert open_receipt(reply["receipt"].encode(), guest.identity).observed.job == guest.job
    for other in (guest.lease["id"], guest.token, proof[:-4] + "AAAA"):
        with refused("bad-countersignature"):
            await guest.ask(kbs.RECEIPT_PATH, {"countersignature": other}, {})


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE runs SET opening = replace(opening, 'UpToDate', 'OutOfDate')",
        """UPDATE runs SET ending = replace(ending, '"released":[', '"released":["x"')""",
        "UPDATE shared SET value = (SELECT value FROM sealed LIMIT 1)",
    ],
)
async def test_the_broker_signs_no_record_that_was_altered_in_its_store(stage, change):
    await close(stage.holder)
    await stage.broker.core.store.write(lambda db: db.run(change))
    with pytest.raises(Unavailable, match="altered"):
        await stage.broker.receipt(stage.holder.lease["id"])


async def test_what_runs_share_is_kept_once(stage):
    log = bytes(range(256)) * 200
    unenrolled = {"ak_public": "", "tpm_quote": {"signature": "", "message": "", "pcrs": []}}
    for _ in range(3):
        guest = stage.holder
        guest.claims["lease"] = None
        await guest.attest(tpm=unenrolled | {"event_log": b64(log)})
        await close(guest)
    evidence = (await receipt_of(stage.broker, guest.lease["id"])).observed.evidence
    assert json.loads(evidence.additional_evidence)["tpm"]["event_log"] == b64(log)
    store = stage.broker.core.store
    [(shared,)] = await store.read(lambda db: db.all("SELECT COUNT(*) FROM shared"))
    assert shared == 4  # collateral, the platform's part of a quote, the event log, the manifest
    kept = await store.read(lambda db: db.all("SELECT opening FROM runs"))
    assert max(len(opening) for (opening,) in kept) < 2500
