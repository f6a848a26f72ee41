"""A policy on the PCRs that real firmware, shim and GRUB extend in the machine's TPM."""

import json
import tomllib

import pytest
import tomli_w

from tests.host.manual import TPM_STEPS, as_owner, start, wait_for

PINNED = ("0", "4", "7", "8", "9")


def run(machine):
    start(machine, "triage")
    return wait_for(machine, "triage")


@pytest.fixture(scope="module")
def pinned(machine):
    """The PCRs of this boot, which the agent's grant now demands, together with Secure Boot."""
    machine.write("vendor.pem", machine.tpm_vendor, "alice")
    as_owner(machine, "owner hosts trust vendor.pem; owner hosts remove debian")
    as_owner(machine, "on_broker join-token > token.json")
    machine.run("install -m 600 ~alice/token.json /etc/enclave/token.json")
    assert "approval" not in machine.run(TPM_STEPS, "alice")
    report = run(machine)
    assert report["outcome"] == "exited", report
    explained = as_owner(machine, f"owner policy explain --lease {report['lease']} --json")
    quoted = json.loads(explained)["facts"]["tpm"]["pcrs"]
    pcrs = {index: quoted[index] for index in PINNED}

    before = as_owner(machine, "owner policy show")
    policy = tomllib.loads(before)
    [grant] = [each for each in policy["grant"] if each["agent"] == "triage"]
    grant.update(pcrs=pcrs, secure_boot=True)
    machine.write("policy.toml", tomli_w.dumps(policy), "alice")
    as_owner(machine, "owner policy set policy.toml")
    return pcrs


def failed_rules(machine):
    explained = as_owner(machine, "owner policy explain || true")
    return {line.split()[1] for line in explained.splitlines() if line.startswith("  FAIL")}


def test_the_broker_sees_the_pcrs_that_the_kernel_sees(machine, pinned):
    for index, value in pinned.items():
        assert machine.run(f"cat /sys/class/tpm/tpm0/pcr-sha256/{index}").lower().strip() == value
        assert value != "0" * 64


def test_a_changed_kernel_command_line_is_refused(machine, pinned):
    machine.boot(kernel_options="lockdown=none")
    report = run(machine)
    assert (report["outcome"], report["code"]) == ("refused", "pcr-mismatch")
    assert "The key has" not in report["journal"]
    assert failed_rules(machine) == {"pcrs.8", "pcrs.9"}


def test_a_boot_without_secure_boot_is_refused(machine, pinned):
    machine.boot(secure_boot=False)
    assert run(machine)["outcome"] == "refused"
    assert {"pcrs.7", "secure_boot"} <= failed_rules(machine)


def test_the_same_boot_again_is_admitted(machine, pinned):
    machine.boot()
    report = run(machine)
    assert (report["outcome"], report["secrets_released"]) == ("exited", ["model-key"])
