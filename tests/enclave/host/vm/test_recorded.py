"""The runner reads what real machines gave their guests."""

from types import SimpleNamespace

from attest.azure.hcl import parse_hcl_report
from attest.tdx import replay_ccel
from enclave.host.vm import open_hardware
from enclave.host.vm.azure import AzureVm
from tests.attest.broker.attestation.kernel import tdx_kernel


def test_each_recorded_paravisor_names_its_processor(vectors):
    reports = [path.read_bytes() for path in vectors.glob("azure-hcl/*/hcl-report.bin")]
    named = [AzureVm(SimpleNamespace(read_index=lambda _, r=r: r)).tee for r in reports]
    assert named == [f"azure-{parse_hcl_report(report).processor}" for report in reports]
    assert set(named) == {"azure-snp", "azure-tdx"}


def test_each_recorded_ccel_replays_the_same_without_its_padding(vectors, tmp_path):
    sizes = []
    for path in vectors.glob("ccel/*/ccel.bin"):
        domain = SimpleNamespace(ccel=path.read_bytes(), quote=lambda _: b"")
        hardware = open_hardware(tdx_kernel(tmp_path / path.parent.name, domain, size=0))
        sent = hardware._sign(bytes(64), b"")["ccel"]
        assert replay_ccel(sent) == replay_ccel(domain.ccel)
        sizes.append((len(sent), len(domain.ccel)))
    assert max(sent for sent, _ in sizes) < max(area for _, area in sizes) / 4
