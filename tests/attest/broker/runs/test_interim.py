"""An interim receipt covers a run that has not closed, and never passes for a final one."""

import json

import pytest

from attest.errors import BadInput, Unavailable
from attest.receipts import (
    Expected,
    open_interim_receipt,
    open_receipt,
    verify_interim_receipt,
    verify_receipt,
)
from attest.wire import kbs
from attest.wire.encoding import b64, unb64url
from enclave.cli.main import main
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import AGENT, MEASUREMENT, OTHER_MEASUREMENT, refused
from tests.attest.broker.runs.support import close
from tests.attest.broker.runs.test_orders import start


@pytest.fixture
async def running(stage):
    stage.order = await stage.broker.create_order(AGENT, args=["private"])
    stage.root = load_vendor(stage.folder).root
    return await start(stage, stage.order)


async def test_an_interim_receipt_verifies_offline_and_follows_its_run(stage, running):
    async def so_far(**expected):
        data = await stage.broker.interim_receipt(running.lease["id"])
        trust = {"root": stage.root, "expected": Expected(**expected)}
        return verify_interim_receipt(data, stage.broker.identity, **trust).receipt.observed

    first = await so_far(job=stage.order.id, measurement=MEASUREMENT)
    assert (first.calls, first.lease_lost, first.checkpoint) == ((), None, None)
    assert await stage.outcome() == 200
    stage.clock.ahead += 30
    await running.attest(tpm=False)
    later = await so_far()
    assert [(call.method, call.path) for call in later.calls] == [("POST", None)]
    assert later.started == first.started < later.last_attested <= later.as_of
    with refused("measurement-mismatch"):
        await so_far(measurement=OTHER_MEASUREMENT)
    with pytest.raises(BadInput, match="no manifest"):
        await so_far(manifest_sha256="0" * 64)
    await start(stage, stage.order, kbs.ANY_LEASE)
    assert (await so_far()).lease_lost == "lease-replaced"


async def test_an_interim_receipt_never_passes_for_a_final_one(stage, running):
    identity, data = stage.broker.identity, await stage.broker.interim_receipt(stage.order.id)
    with refused("interim-receipt"):
        open_receipt(data, identity)
    with refused("interim-receipt"):
        verify_receipt(data, identity, root=stage.root)
    with refused("simulated-evidence"):
        verify_interim_receipt(data, identity)
    envelope = json.loads(data)
    payload = unb64url(envelope["payload"].rstrip("=").replace("+", "-").replace("/", "_"))
    relabelled = envelope | {"payload": b64(payload.replace(b"interim-receipt", b"receipt"))}
    with refused("receipt-signature"):
        open_receipt(json.dumps(relabelled).encode(), identity)
    await close(running)
    with refused("already-closed"):
        await stage.broker.interim_receipt(stage.order.id)
    with refused("final-receipt"):
        open_interim_receipt(await stage.broker.receipt(stage.order.id), identity)


async def test_a_rewritten_start_gets_no_interim_receipt(stage, running):
    sql = "UPDATE runs SET opening = REPLACE(opening, 'UpToDate', 'OutOfDate')"
    await stage.broker.core.store.write(lambda db: db.run(sql))
    with pytest.raises(Unavailable, match="altered"):
        await stage.broker.interim_receipt(stage.order.id)


async def test_the_command_and_its_page_say_interim(stage, running, tmp_path, capfd):
    (file := tmp_path / "receipt.json").write_bytes(
        await stage.broker.interim_receipt(stage.order.id)
    )
    trust = ["--broker", stage.folder / "identity.json", "--root"]
    words = ["verify", "receipt", file, *trust, stage.folder / "simulated-root.pem"]

    def verify(*more):
        return main([*map(str, (*words, *more))]), "".join(capfd.readouterr())

    code, said = verify()
    assert (code, "This is an interim receipt" in said) == (1, True)
    code, said = verify("--interim", "--order", stage.order.id, "--html", tmp_path / "page.html")
    assert (code, "INTERIM. The interim" in said, "OK" in said) == (0, True, False)
    page = (tmp_path / "page.html").read_text()
    assert "the run had not closed" in page
    assert "Verified" not in page
    assert json.loads(verify("--interim", "--json")[1])["interim"] is True
    await stage.broker.revoke("order", stage.order.id)
    file.write_bytes(await stage.broker.interim_receipt(stage.order.id))
    code, said = verify("--interim")
    assert (code, "lost its lease (order-revoked)" in said) == (3, True)
