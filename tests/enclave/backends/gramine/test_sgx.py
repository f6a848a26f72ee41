"""All of gramine-sgx that can be shown without the hardware."""

import io
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import enclave as api
from attest.sgx import QuoteVerifier
from enclave.backends.gramine import backend, checks
from enclave.guest import quotes
from enclave.guest.failures import Failure, Outage
from sim.sgx.vendor import Vendor
from tests.agents import write_agent
from tests.attest.sgx.support import NOW
from tests.enclave.backends.gramine.owners import hardware_owner
from tests.enclave.backends.gramine.support import needs_gramine
from tests.support import enclave

no_sgx = pytest.mark.skipif(os.path.exists(checks.DEVICE), reason="this machine has SGX")
MRENCLAVE = bytes(range(32))


class AttestationDevice:
    """/dev/attestation as Gramine documents it.

    The process has one buffer of report data. A write reaches it on close, cut or padded to 64
    bytes, and opening `quote` quotes whatever it holds at that moment.
    """

    def __init__(self, folder):
        self.folder, self.vendor = folder, Vendor.create()
        self.platform = self.vendor.make_platform()
        self.buffer = bytes(64)
        (folder / "attestation_type").write_text("dcap")

    def open(self, path, mode):
        device = self

        class ReportData(io.BytesIO):
            def close(self):
                if not self.closed:
                    device.buffer = self.getvalue()[:64].ljust(64, b"\0")
                super().close()

        name = os.path.basename(path)
        if name == "user_report_data":
            return ReportData()
        if name != "quote":
            return open(path, mode)
        if self.platform is None:
            raise PermissionError(13, "Permission denied")
        time.sleep(0.005)  # lets any other thread in
        return io.BytesIO(self.platform.quote(mrenclave=MRENCLAVE, report_data=self.buffer))

    def quote(self, report_data):
        return quotes.tee_quote(report_data, runner=None)


@pytest.fixture
def device(tmp_path, monkeypatch):
    device = AttestationDevice(tmp_path)
    monkeypatch.setattr(quotes, "open", device.open, raising=False)
    monkeypatch.setattr(quotes, "DEVICE", str(tmp_path))
    return device


@pytest.mark.parametrize("locked", [True, False])
def test_each_thread_gets_a_quote_of_its_own_data_thanks_to_the_lock(device, monkeypatch, locked):
    if not locked:
        monkeypatch.setattr(quotes, "_device_lock", nullcontext())
    wanted = [bytes([number]) * 64 for number in range(32)]
    with ThreadPoolExecutor(8) as pool:
        given = list(pool.map(device.quote, wanted))
    verifier, collateral = QuoteVerifier(device.vendor.root), device.vendor.collateral(at=NOW)
    quoted = [verifier.verify(quote, collateral, at=NOW).report_data for quote in given]
    assert (quoted == wanted) == locked


def test_an_enclave_without_a_quote_never_asks_the_runner_for_one(device):
    device.platform = None
    with pytest.raises(Outage, match="no SGX quote: Permission denied"):  # so it is tried again
        device.quote(bytes(64))
    (device.folder / "attestation_type").write_text("none")
    with pytest.raises(Failure, match="'none', not 'dcap'"):
        device.quote(bytes(64))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The files of a well set-up SGX host."""
    files = {
        "proc/cpuinfo": "processor : 0\nflags : fpu sgx sgx_lc\n",
        "dev/sgx_enclave": "",
        "dev/sgx_provision": "",
        "usr/lib64/libdcap_quoteprov.so.1": "",
        "etc/sgx_default_qcnl.conf": '{\n // "pccs_url": "old"\n "pccs_url": "https://pccs/"\n}',
        "var/run/aesmd/other": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checks, "_ROOT", tmp_path)
    with socket.socket(socket.AF_UNIX) as aesm:
        aesm.bind("var/run/aesmd/aesm.socket")
        yield tmp_path


@pytest.mark.parametrize(
    ("name", "text", "cause", "required"),
    [
        ("proc/cpuinfo", "flags : fpu sgx_lc", "offers no SGX", True),
        ("proc/cpuinfo", "flags : fpu sgx", "launch control", True),
        ("dev/sgx_enclave", None, "sgx_enclave is missing", True),
        ("var/run/aesmd/aesm.socket", "not a socket", "AESM socket", True),
        ("dev/sgx_provision", None, "sgx_provision is missing", False),
        ("usr/lib64/libdcap_quoteprov.so.1", None, "quoteprov.so.1 is missing", False),
        ("etc/sgx_default_qcnl.conf", '// "pccs_url": "x"', "no certificate service", False),
    ],
)
def test_each_missing_part_is_named(machine, name, text, cause, required):
    *_, provider = healthy = checks.sgx_checks()
    assert all(check.ok for check in healthy)
    assert provider.detail.endswith("https://pccs/")
    (machine / name).unlink()
    if text:
        (machine / name).write_text(text)
    [failed] = [check for check in checks.sgx_checks() if not check.ok]
    assert cause in failed.detail
    assert failed.remedy
    with pytest.raises(api.Unavailable, match=cause) if required else nullcontext():
        checks.require_sgx()


@no_sgx
@needs_gramine
def test_without_hardware_the_default_backend_stops_with_125_and_names_it(built, tmp_path):
    report = tmp_path / "report"
    done = enclave("run", built.path, "--dev", "--report", report, "--", "print('ran')")
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("enclave: This machine cannot run an SGX enclave")
    assert "/dev/sgx_enclave is missing" in done.stderr
    assert json.loads(report.read_text())["outcome"] == "not-started"


def test_with_hardware_a_simulated_broker_is_named(monkeypatch):
    monkeypatch.setattr(backend, "require_sgx", lambda: None)
    with pytest.raises(api.BadInput, match=r"(?s)simulated broker.*enclave broker init"):
        backend.GramineSgx("gramine-sgx").require(simulated_broker=True)


@pytest.mark.slow
@no_sgx
@needs_gramine
async def test_the_real_sgx_loader_starts_in_the_jail_and_nothing_falls_back(machine, monkeypatch):
    """This is the set-up of `make test-sgx`, with stand-ins for the device and the socket."""
    monkeypatch.setattr(backend, "require_sgx", lambda: None)
    monkeypatch.setattr(backend, "DEVICE", "/dev/zero")
    monkeypatch.setattr(backend, "AESM_SOCKET", f"{machine}{checks.AESM_SOCKET}")
    async with hardware_owner(machine, "none") as owner:
        secrets = [{"name": "key", "env": "KEY"}]
        manifest = write_agent(machine / "a", secrets=secrets, attestation=owner.attestation)
        bundle = await owner.publish(manifest, machine / "b", {"key": b"a\0b\n"})
        result = await owner.run(bundle, args=["print('ran')"])
    report = result.report
    assert (report.backend, report.simulated, report.exit_code) == ("gramine-sgx", False, 125)
    assert (result.stdout, report.secrets_released) == (b"", ())
    assert "Enclave creation IOCTL failed" in report.gramine_log
