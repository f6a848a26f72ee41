"""`enclave build`."""

import json

from tests.enclave.builder.support import write_agent
from tests.support import enclave


def test_build_prints_the_measurement_that_inspect_finds(tmp_path):
    folder, output = write_agent(tmp_path / "agent", {".env": ""}), tmp_path / "a.bundle"
    built = json.loads(enclave("build", folder, "-o", output, "--dev", "--json").stdout)
    assert ".env" in built["warnings"][0]
    seen = json.loads(enclave("inspect", output, "--json").stdout)
    assert seen["measurement"] == built["measurement"]
    assert seen["broker"]["simulated"]
    assert "cryptography" in seen["packages"]


def test_build_needs_a_usable_broker(tmp_path):
    folder, output = write_agent(tmp_path / "agent"), tmp_path / "a.bundle"
    done = enclave("build", folder, "-o", output)
    assert (done.returncode, "--broker --dev is required" in done.stderr) == (2, True)
    done = enclave("build", folder, "-o", output, "--broker", folder / "agent.py", "--json")
    assert (done.returncode, "is not a broker's identity" in json.loads(done.stdout)["reason"]) == (
        2,
        True,
    )
