"""Whole runs on a TPM that takes 600 ms for a quote."""

import base64
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from enclave.host.simulation import simulation_kit
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmFactory
from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.host.tpm.chip import Chip

RUNS = 12
AGENT = "import time; time.sleep(12); print('finished')"


@pytest.mark.slow
def test_twelve_runners_keep_five_second_leases_and_their_receipts_verify(tmp_path):
    site = Deployment(tmp_path)
    bundle = site.publish(write_agent(site.owner / "agent", AGENT), "bundle", "--lifetime", "5s")
    TpmFactory.from_json(simulation_kit(site.broker)["tpm_factory"]).manufacture(tmp_path / "tpm")
    with (
        SoftwareTpm(tmp_path / "tpm") as tpm,
        Chip(tpm, quote_seconds=0.6) as chip,
        tempfile.TemporaryDirectory() as short_path,
        site.serving() as url,
        ThreadPoolExecutor(RUNS) as threads,
    ):
        site.as_owner("broker", "join-token", "-o", "token")
        words = ["--broker", url, "--token", site.ship("token"), "--name", "the-host"]
        succeed(site.as_host("enrol", *words, "--tcti", chip.tcti(short_path)))

        def run(number):
            return site.as_host("run", bundle, "--broker", url, "--receipt", f"{number}.receipt")

        assert [succeed(each) for each in threads.map(run, range(RUNS))] == ["finished\n"] * RUNS

    receipts = [site.host / f"{number}.receipt" for number in range(RUNS)]
    shared = [path for path in receipts if b"batch_path" in payload_of(path)]
    assert shared
    trust = [
        "--broker",
        site.broker / "identity.json",
        "--root",
        site.broker / "simulated-root.pem",
    ]
    assert json.loads(site.as_owner("verify", "receipt", shared[0], *trust, "--json"))["ok"]


def payload_of(receipt):
    return base64.b64decode(json.loads(receipt.read_text())["payload"])
