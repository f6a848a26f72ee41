"""Each expected figure is in no input: only the agent's own tools can have worked it out."""

import json
import subprocess
import sys

import pytest
from uv import find_uv_bin

from sim.model_api import LABEL
from tests.support import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOOLS_SAID = f"{LABEL} The tools said:"


async def test_openai_agents_hands_over_and_streams_the_refund(clone, run, api):
    answer, signature = (await run(clone("openai-agents"))).stdout.decode().splitlines()
    assert answer.startswith(TOOLS_SAID)
    assert answer.endswith("Refund: 93.15 EUR")  # three lamps at 34.50, less a tenth
    assert (signature, api.requests) == ("Answered by refunds.", 4)


@pytest.mark.parametrize("backend", ["sim"])
async def test_the_relay_refuses_the_trace_if_tracing_is_left_on(clone, run):
    manifest = clone("openai-agents") / "enclave.toml"
    manifest.write_text(manifest.read_text().replace('TRACING = "1"', 'TRACING = "0"'))
    result = await run(manifest.parent, refused=["/v1/traces/ingest"])
    assert b"Refund: 93.15 EUR" in result.stdout


async def test_langgraph_resumes_from_a_checkpoint_that_the_host_cannot_read(
    clone, run, api, tmp_path
):
    folder, host = clone("langgraph"), tmp_path / "host"
    with (folder / "pyproject.toml").open("a") as file:  # the tests have no other system's wheels
        file.write("[tool.uv]\nenvironments = [\"sys_platform == 'linux'\"]\n")
    subprocess.run([find_uv_bin(), "lock", "--quiet"], cwd=folder, check=True)
    assessment = f"{TOOLS_SAID} 570.00 EUR is allowed, and the claim is 85.00 over.\n"

    claim = ["submit", "E-17", "City: Oslo", "Nights: 3", "Amount: 655 EUR"]
    first = await run(folder, job_args=claim, mounts={"/app/state": host})
    assert first.stdout.decode() == f"E-17 waits for a decision. {assessment}"
    state, [sealed] = first.outputs["/app/state"], host.glob("*.age")
    assert b"Oslo" in (state / "checkpoints.sqlite").read_bytes()
    assert b"Oslo" not in sealed.read_bytes()

    checkpoints = {"checkpoints.sqlite": (state / "checkpoints.sqlite").read_bytes()}
    decision = ["decide", "E-17", "approved"]
    second = await run(folder, job_args=decision, inputs={"/app/state": checkpoints})
    assert second.stdout.decode() == f"E-17: Approved. {assessment}"
    assert api.requests == 2  # both in the first run


async def test_pydantic_ai_gives_a_typed_verdict_on_each_invoice(clone, run):
    result = await run(clone("pydantic-ai"))
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"invoice": "INV-7001", "overcharge": 0, "payable": True},
        {"invoice": "INV-7002", "overcharge": 44.75, "payable": False},
    ]


async def test_the_node_server_prices_the_weight_that_the_python_server_gave(clone, run):
    result = await run(clone("mcp-servers"))
    stock = json.dumps({"available": True, "kilograms": 7.75})  # 25 hinges of 310 g
    assert result.stdout.decode() == f"{TOOLS_SAID} {stock} Shipping: 29.30 EUR\n"  # 8 kg to Norway


def test_the_script_runs_an_example_on_sim_with_no_account(clone):
    script = [sys.executable, REPOSITORY / "scripts" / "stand-in.py"]
    done = subprocess.run(
        [*script, clone("openai-agents"), "--dev"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Refund: 93.15 EUR" in done.stdout
