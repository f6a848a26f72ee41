"""Which runs the broker lets close late, and what their receipts then say."""

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from attest.broker import open_broker
from attest.broker.admin import backup
from attest.broker.runs.closing import Request
from attest.receipts import verify_receipt
from attest.wire import kbs
from attest.wire.keys import CURVE
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import MEASUREMENT, refused
from tests.attest.broker.runs.support import begin_job, close, last_word, never_closed, receipt_of

DELAYS = pytest.mark.parametrize("delay", [0, 301, 30 * 86400], ids=["live", "lapsed", "swept"])


async def wait(stage, seconds):
    stage.clock.ahead += seconds
    await stage.broker.tidy()


async def close_late(guest, kept):
    return (await guest.ask(kbs.CLOSE_PATH, kept | {"late": True}, {}))["countersignature"]


@DELAYS
async def test_a_kept_statement_closes_its_run_and_the_receipt_says_so(stage, delay):
    broker, guest = stage.broker, await begin_job(stage)
    kept = last_word(guest, exit_status=3)
    assert await stage.outcome() == 200
    await stage.ended()
    await wait(stage, delay)
    if delay == 301:
        with refused("lease-lapsed"):
            await guest.attest(tpm=False)
        with refused("lease-lapsed"):
            await guest.ask(kbs.CLOSE_PATH, kept, {})
    countersignature = await close_late(guest, kept)
    data = await broker.receipt(guest.job)
    receipt = verify_receipt(data, broker.identity, root=broker.core.sgx_root).receipt
    seen, status = receipt.observed, await broker.job(guest.job)
    assert (seen.closed_late, receipt.asserted.exit_status, len(seen.calls)) == (True, 3, 1)
    assert (seen.closed - seen.last_attested).total_seconds() >= delay
    assert (status.state, status.closed_late) == ("closed", True)
    assert guest.lease["id"] not in await never_closed(broker)
    assert await stage.outcome() in ("lease-finished", "unknown-token")
    assert await close_late(guest, kept) == countersignature
    with refused("already-closed"):
        await close_late(guest, last_word(guest, exit_status=0))


async def test_a_run_whose_guest_never_heard_the_answer_had_closed_in_time(stage):
    guest = await begin_job(stage)
    kept = last_word(guest)
    first = (await guest.ask(kbs.CLOSE_PATH, kept, {}))["countersignature"]
    await wait(stage, 86400)
    assert await close_late(guest, kept) == first
    assert not (await receipt_of(stage.broker, guest.job)).observed.closed_late


async def revoke_platform(stage, guest):
    revoking = load_vendor(stage.folder).collateral(evaluation=2, revoked=[guest.machine.platform])
    await stage.broker.import_collateral(revoking.to_json())


WITHDRAWALS = {
    "lease-revoked": lambda stage, guest: stage.broker.revoke_lease(guest.lease["id"]),
    "job-revoked": lambda stage, guest: stage.broker.revoke("job", guest.job),
    "measurement-revoked": lambda stage, _: stage.broker.revoke("measurement", MEASUREMENT),
    "platform-revoked": lambda stage, g: stage.broker.revoke("platform", g.machine.platform.ppid),
    "no-grant": lambda stage, _: stage.broker.set_policy("format = 1"),
    "revoked-platform": revoke_platform,
}


@DELAYS
@pytest.mark.parametrize("code", WITHDRAWALS)
async def test_a_revoked_run_cannot_close_late_whenever_it_was_revoked(stage, code, delay):
    guest = await begin_job(stage)
    await wait(stage, delay)
    if delay == 301:
        with refused("lease-lapsed"):  # which the broker notes as the lease's end
            await guest.attest(tpm=False)
    await WITHDRAWALS[code](stage, guest)
    await wait(stage, 7200)
    with refused(code):
        await close_late(guest, last_word(guest))
    with refused(code):
        await stage.broker.close_late(msgspec.convert(last_word(guest), Request))
    with refused("never-closed"):
        await stage.broker.receipt(guest.job)
    assert [each["refusal"]["code"] for each in await stage.records("close")] == [code] * 2


async def test_a_late_statement_is_held_to_its_key_and_its_job(stage):
    guest = await begin_job(stage, outputs={"/out": ["age1a"]})
    await wait(stage, 7200)
    outputs = {"/out": "cd" * 32}
    for lie in ({"key": ec.generate_private_key(CURVE)}, {"inputs": outputs}, {"job": None}):
        with refused("bad-closing"):
            await close_late(guest, last_word(guest, outputs=outputs, **lie))
    with refused("unknown-lease"):
        await close(guest, outputs=outputs)
    await close_late(guest, last_word(guest, outputs=outputs))


async def test_a_restored_broker_cannot_know_what_became_of_a_run(stage, tmp_path, request):
    if request.config.getoption("store") != "sqlite":
        pytest.skip("it restores into a plain folder")
    guest = await begin_job(stage)
    await wait(stage, 7200)
    backup.back_up(stage.folder, tmp_path / "backup")
    (restored := tmp_path / "restored").mkdir(0o700)
    (restored / "master.key").write_bytes((stage.folder / "master.key").read_bytes())
    (restored / "master.key").chmod(0o600)
    await backup.restore(tmp_path / "backup", restored)
    async with open_broker(restored) as broker:
        with refused("unknown-lease"):
            await broker.close_late(msgspec.convert(last_word(guest), Request))
