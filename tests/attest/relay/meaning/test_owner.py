"""What the owner and an auditor see: the commands, the metrics and the receipt."""

import asyncio
import hashlib
import io
import json

import pytest
from msgspec.structs import replace

from attest import receipts
from attest.broker import serve
from attest.broker.remote import remote_admin
from attest.receipts import ModelUse, ToolUse
from enclave.cli.main import main
from tests.attest.broker.hardware import Commands
from tests.attest.broker.harness import AGENT, Guest
from tests.attest.broker.runs.support import begin_job, close, receipt_of
from tests.attest.receipts.test_command import Page
from tests.attest.relay.meaning.support import ASK, CHAT, metering, waiting
from tests.attest.relay.meaning.test_budgets import RESERVE
from tests.attest.relay.support import HOST, LOOPBACK
from tests.support import until

pytestmark = pytest.mark.slow

HOSTILE = b"5 to Ann\n\n0123456789abcdef  triage/key\x1b[2J"


def calling(tool):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}}


async def busy_run(stage, **terms):
    """A closed job with calls of every kind. Returns it, and the request that was approved."""
    rule = {"models": ("small", "canary"), "tools": ("search", "canary"), "max_tokens": 10_000}
    await metering(stage, **rule, approve=("tool canary",), per=3600.0)
    guest = await begin_job(stage, **terms)
    for model in ("small", "canary", "small"):
        assert await stage.outcome("POST", CHAT, json=ASK | {"model": model}) == 200
    del stage.upstream.reply  # which reports no usage
    assert await stage.outcome("POST", CHAT, json=ASK) == 200
    assert await stage.outcome("POST", "/mcp", json=calling("search")) == 200
    assert await stage.outcome("POST", "/mcp", json=calling("canary2")) == "tool-not-allowed"
    credential = await stage.broker.add_credential("ann")
    async with serve(stage.broker, LOOPBACK, LOOPBACK) as server:
        ann, shown = remote_admin(server.admin_url, credential), []
        for path, answer in ("/canary", ann.approve), ("/canary/2", stage.broker.deny):
            call = asyncio.create_task(stage.outcome("POST", path, json=calling("canary")))
            [held] = await waiting(ann)
            shown.append(await ann.held_request(held.id))
            await answer(held.id)
            await call
        await stage.ended(6)
        scraper = Guest(server.admin_address, stage.broker.identity, None)
        stage.metrics = await scraper.ask(
            "/metrics", None, {"Authorization": f"Bearer {credential.token}"}
        )
    await close(guest)
    return guest.job, shown[0]


async def test_the_receipt_the_budgets_and_the_metrics_agree(stage, capsys, tmp_path):
    job, approved = await busy_run(stage)
    seen = (await receipt_of(stage.broker, job)).observed
    assert seen.models == (
        ModelUse("key", "small", 3, 60, 24, RESERVE),
        ModelUse("key", "canary", 1, 30, 12, 0),
    )
    assert seen.tools == (ToolUse("key", "canary", 1), ToolUse("key", "search", 1))
    yes, no = seen.approvals
    assert (yes.approved, yes.decided_by, yes.sent) == (True, "credential:ann", True)
    assert (no.approved, no.decided_by[:6], no.sent) == (False, "local:", False)
    assert yes.digest == hashlib.sha256((approved.salt + approved.text).encode()).hexdigest()
    assert [call.tokens for call in seen.calls[:5]] == [42, 42, 42, RESERVE, None]
    assert [call.approval for call in seen.calls[-2:]] == [yes.id, no.id]

    budgets = await Commands(stage, capsys)("budgets")
    for words in [
        f"{RESERVE + 126} of 10,000  1h, until",
        f"model small: 3 call(s), 60 tokens in, 24 out, {RESERVE} unreported",
        "tool search: 1 call(s)",
        "approved by credential:ann: 1 call(s)",
    ]:
        assert words in budgets
    whose = f'agent="{AGENT}",secret="key"'
    for line in [
        f'tokens_total{{{whose},model="small",kind="output"}} 24',
        f'tokens_total{{{whose},model="small",kind="unreported"}} {RESERVE}',
        f'tool_calls_total{{{whose},tool="search"}} 1',
        f'approvals_total{{{whose},outcome="approved",by="credential:ann"}} 1',
        "approvals_waiting 0",
    ]:
        assert f"enclave_broker_{line}\n" in stage.metrics

    (tmp_path / "receipt.json").write_bytes(await stage.broker.receipt(job))
    words = ["verify", "receipt", tmp_path / "receipt.json", "--html", tmp_path / "page.html"]
    words += ["--broker", stage.folder / "identity.json"]
    assert main([*map(str, words), "--root", str(stage.folder / "simulated-root.pem")]) == 0
    for shown in capsys.readouterr().out, "\n".join(Page(tmp_path / "page.html").texts):
        assert f"small with key: 60 in, 24 out, up to {RESERVE} unreported, over 3 calls" in shown
        assert "search with key: 1 call" in shown
        assert f"POST {HOST}/canary, the tool canary: approved by credential:ann at" in shown


async def test_a_private_jobs_receipt_has_the_totals_and_no_name_that_the_agent_chose(stage):
    job, _ = await busy_run(stage, args=["private"])
    receipt = await receipt_of(stage.broker, job)
    assert receipt.observed.models == (ModelUse("key", None, 4, 90, 36, RESERVE),)
    assert receipt.observed.tools == (ToolUse("key", None, 2),)
    assert receipt.observed.approvals[0].decided_by == "credential:ann"
    assert "canary" not in repr(receipt)


async def test_the_totals_cover_calls_and_names_past_the_limits_and_calls_in_progress(
    stage, monkeypatch
):
    monkeypatch.setattr(receipts, "MAX_CALLS", 1)
    monkeypatch.setattr(receipts, "MAX_NAMES", 1)
    provider = await metering(stage, max_tokens=10_000)
    for model in "abbc":
        assert await stage.outcome("POST", CHAT, json=ASK | {"model": model}) == 200
    provider.open.clear()
    call = asyncio.create_task(stage.outcome("POST", CHAT, json=ASK))
    await until(lambda: provider.bodies[4:])
    await close(stage.holder)
    assert await call == "lease-finished"
    seen = (await receipt_of(stage.broker, stage.holder.lease["id"])).observed
    assert seen.calls_unlisted == 4
    assert seen.models[0] == ModelUse("key", "b", 2, 60, 24, 0)
    assert seen.models[1:] == (
        replace(seen.models[0], model=None, calls=3, unreported_tokens=RESERVE),
    )


async def test_the_owner_reads_and_answers_from_the_command_line(stage, capsys, tmp_path):
    broker = Commands(stage, capsys)
    await stage.allow(approve=("POST /v1/chat",))
    assert await broker("approvals") == "No call is waiting.\n"
    short = asyncio.create_task(stage.outcome(data=HOSTILE))
    await waiting(stage.broker)
    long = asyncio.create_task(stage.outcome(data=b"a" * 5000 + b"the end"))
    first, second = await waiting(stage.broker, 2)
    shown = await broker("approvals")
    assert f"  | POST https://{HOST}/v1/chat\n" in shown
    assert "  | 5 to Ann\n  | \n  | 0123456789abcdef  triage/key\\x1b[2J\n" in shown
    assert "aaa" not in shown
    assert "the end" in await broker("approvals", second.id.upper())
    assert (await broker("approvals", "--json"))["approvals"][1]["request"].endswith("the end")

    reader = await stage.broker.add_credential("reader", read_only=True)
    (tmp_path / "reader.json").write_bytes(reader.to_json())
    async with serve(stage.broker, LOOPBACK, LOOPBACK) as server:
        remote = ["--admin", server.admin_url, "--credential", str(tmp_path / "reader.json")]
        assert await asyncio.to_thread(main, ["broker", "approvals", "--json", *remote]) == 0
        assert [each["request"] for each in json.loads(capsys.readouterr().out)["approvals"]] == [
            None
        ] * 2
        assert await asyncio.to_thread(main, ["broker", "approve", first.id, *remote]) == 1
        assert "read-only" in capsys.readouterr().err

    assert "16 hex digits" in await broker("approve", "7", code=2)
    assert "no such approval" in await broker("deny", "0" * 16, code=2)
    assert await broker("approve", first.id) == f"Approved POST {HOST}/v1/chat.\n"
    await broker("deny", second.id)
    assert [await short, await long] == [200, "approval-denied"]
    assert "was denied" in await broker("approve", second.id, code=1)


@pytest.mark.parametrize("saved", [b"%s\n", b"\xef\xbb\xbf%s\r\n"])
async def test_the_webhook_is_read_from_stdin_and_only_its_origin_is_shown(
    stage, capsys, monkeypatch, saved
):
    broker = Commands(stage, capsys)
    url = b"https://127.0.0.1:9/canary"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved % url)))
    said = "Waiting calls are announced to https://127.0.0.1:9.\n"
    assert [await broker("webhook", "--set"), await broker("webhook")] == [said, said]
    assert "canary" not in str(await stage.records("set-webhook"))
    assert await broker("webhook", "--off") == await broker("webhook") == "No webhook is set.\n"
