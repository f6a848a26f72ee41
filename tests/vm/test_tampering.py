"""Real boots at an owner's broker. Each change would still boot and run, were it not measured."""

import json
import shutil

import pytest

from enclave.backends.vm import qemu
from enclave.backends.vm.image import DISK, KERNEL
from enclave.builder.vm import cached_image
from tests.agents import write_agent
from tests.deployment import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

AGENT = "import os\nprint(os.environ['KEY'][::-1])"


class Site(Deployment):
    """The owner allows one image. The host has enrolled, and boots what it likes."""

    def run(self, *options):
        """The run's report, its output, and what the owner's log gained."""
        before = len(self.records())
        words = ["--broker", self.url, "--backend", "vm", "--vm-cpus", 1, "--report", "report.json"]
        done = self.as_host("run", "agent.bundle", *words, "--vm-image", self.image, *options)
        report = json.loads((self.host / "report.json").read_text())
        return report, done.stdout, self.records()[before:]

    def records(self):
        audit = self.as_owner("broker", "audit", "--tail", 1000, "--json")
        return json.loads(audit)["records"]

    def changed(self, folder, old, new):
        """The options that boot a copy of the disk in which these bytes are changed."""
        disk = (self.image / DISK).read_bytes()
        assert (old in disk, len(old)) == (True, len(new))
        shutil.copytree(self.image, folder / "image", ignore=shutil.ignore_patterns(DISK, "inputs"))
        (folder / "image" / DISK).write_bytes(disk.replace(old, new))
        return "--vm-image", folder / "image"

    def refuses(self, options, code, key):
        report, output, [record] = self.run(*options)
        assert (report["outcome"], report["code"], output) == ("refused", code, "")
        assert (report["secrets_released"], record["action"]) == ([], "attest")
        assert f"The VM's {key} is" in json.dumps(record["refusal"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.image, secrets = cached_image().folder, [{"name": "key", "env": "KEY"}]
    manifest = write_agent(site.owner / "agent", AGENT, secrets=secrets)
    with site.serving() as site.url:
        site.as_owner("broker", "secret", "set", "probe/key", stdin="for-this-image")
        site.publish(manifest, "agent.bundle", "--vm", site.image)
        site.enrol(site.url)
        yield site


def test_the_allowed_image_gets_the_secret_and_its_receipt_verifies_offline(site):
    report, output, _ = site.run("--receipt", "receipt.json")
    assert (report["secrets_released"], output) == (["key"], "egami-siht-rof\n")
    trusted = ["--broker", site.broker / "identity.json", "--bundle", site.host / "agent.bundle"]
    trusted += ["--root", site.broker / "simulated-amd-root.pem", "--vm", site.image]
    verdict = site.as_owner("verify", "receipt", site.host / "receipt.json", *trusted, "--json")
    passed = {check["subject"] for check in json.loads(verdict)["checks"] if check["passed"]}
    assert passed >= {"Image", "Code"}


def test_no_secret_for_a_changed_firmware(site, tmp_path):
    firmware, unused = qemu.FIRMWARE.read_bytes(), b"\xff" * 8192
    middle = firmware.index(unused) + len(unused) // 2
    (tmp_path / "firmware").write_bytes(firmware[:middle] + b"\0" + firmware[middle + 1 :])
    site.refuses(["--vm-firmware", tmp_path / "firmware"], "paravisor-mismatch", "paravisor")


def test_no_secret_for_a_changed_kernel(site, tmp_path):
    kernel = (site.image / KERNEL).read_bytes()
    version = kernel[0x200 + int.from_bytes(kernel[0x20E:0x210], "little") :][:100]  # only a label
    changed = site.changed(tmp_path, version, b"9" + version[1:])
    site.refuses(changed, "image-mismatch", "vtpm_pcr4")


def test_no_secret_for_a_changed_command_line(site, tmp_path):
    changed = site.changed(tmp_path, b"sysctl.kernel.sysrq=0", b"sysctl.kernel.sysrq=1")
    site.refuses(changed, "image-mismatch", "vtpm_pcr4")
    explained = site.as_host("broker", "policy", "explain", "--dir", site.broker).stdout
    assert "FAIL  vtpm_pcr9" in explained


def test_a_changed_root_block_stops_the_vm_before_it_attests(site, tmp_path):
    docstring = b"One bundle and one run, in this order"  # of the runner's first module
    report, output, records = site.run(*site.changed(tmp_path, docstring, docstring.upper()))
    assert (report["outcome"], report["code"], output) == ("not-started", "vm-failed", "")
    assert (report["secrets_released"], records) == ([], [])
