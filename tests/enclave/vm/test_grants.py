"""The owner's and the auditor's commands, for runs in VMs that never boot."""

import json

import pytest

from enclave.host.vm.paravisor import paravisor_of
from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.enclave.vm.processes import rented_vms
from tests.support import enclave

pytestmark = pytest.mark.slow

SECRETS = [{"name": "key", "env": "KEY"}]


def test_one_bundle_runs_on_sgx_and_in_a_vm_each_by_its_own_grant(tmp_path):
    site = Deployment(tmp_path)
    manifest = write_agent(site.owner / "agent", "print('ran')", secrets=SECRETS)
    with (
        site.serving() as url,
        rented_vms(site.host / "state", site.broker / "identity.json") as vms,
    ):
        site.as_owner("broker", "secret", "set", "probe/key", stdin="a-long-value")
        bundle = site.publish(manifest, "agent.bundle", "--host", "the-host")
        site.enrol(url)
        run = ["run", bundle, "--broker", url]
        in_vm = [*run, "--backend", "vm", "--vm-at", vms.address]
        refusal = site.as_host(*in_vm)
        assert (refusal.returncode, "allows none on AZURE-SNP" in refusal.stderr) == (126, True)

        paravisor = f"paravisor={paravisor_of(vms.options.firmware)}"
        site.as_owner("broker", "allow", bundle, "--vm", vms.options.image, "--boot", paravisor)
        assert succeed(site.as_host(*in_vm)) == succeed(site.as_host(*run)) == "ran\n"
        # The manifest's TPM and the first grant's host hold in the VM too.
        site.as_owner("broker", "hosts", "remove", "the-host")
        refusal = site.as_host(*in_vm)
        assert (refusal.returncode, "not enrolled" in refusal.stderr) == (126, True)


def test_a_development_receipt_needs_neither_a_root_nor_digests(bundle, tmp_path):
    with rented_vms() as vms:
        vm = ["--vm-at", vms.address, "--vm-image", vms.options.image]
        vm += ["--backend", "vm", "--vm-firmware", vms.options.firmware]
        words = ["--mount", f"/out={tmp_path}/out", "--receipt", tmp_path / "receipt", "--", "pass"]
        succeed(enclave("run", bundle, "--dev", *vm, *words, env={"KEY": "a-long-value"}))
    verify = ["verify", "receipt", tmp_path / "receipt", "--dev", "--bundle", bundle, "--json"]
    checks = json.loads(succeed(enclave(*verify)))["checks"]
    assert {check["subject"] for check in checks if check["passed"]} >= {"Image", "Code"}
    other = enclave(*verify, "--boot", f"vtpm_pcr4={'1' * 64}")
    assert (other.returncode, json.loads(other.stdout)["code"]) == (1, "image-mismatch")
