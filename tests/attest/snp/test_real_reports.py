"""Reports, certificates and revocation lists from real AMD machines."""

import hashlib
import ssl
from datetime import timedelta

import pytest
from msgspec.structs import replace

from attest.snp import AMD_ROOT, AmdCollateral, parse_report, verify_report
from attest.snp.chains import read_vek
from attest.snp.collateral import authenticate
from attest.snp.report import Report
from enclave.cli.main import main
from tests.attest.sgx.support import flipped, refusal
from tests.attest.snp.support import AMD_FILES, Case, cases_in, verify

# The checks that expected.json names, and our refusal for each.
CODES = {
    "in_date": {"collateral-expired", "collateral-not-yet-valid"},
    "signature": {"bad-signature"},
    "chain": {"bad-signature", "bad-collateral", "untrusted-root"},
    "crl": {"revoked-platform", "bad-collateral", "collateral-expired"},
    "key_kind": {"bad-signature", "bad-collateral"},
    "tcb_matches_certificate": {"certificate-mismatch"},
    "chip_id_matches_certificate": {"certificate-mismatch"},
}
pytestmark = pytest.mark.filterwarnings("error")  # `cryptography` warns of their serial numbers


@pytest.fixture
def genoa(vectors):
    return Case(vectors / "snp" / "genoa-v3-vcek-trustee")


def test_every_real_report_gives_its_expected_result(vectors, capsys):
    for case in cases_in(vectors / "snp"):
        expected = case.expected
        options = case.options(**AMD_FILES) if case.at else []
        code, shown = verify(capsys, "snp", case.folder / "report.bin", *options)
        if expected["verdict"] == "no-collateral":
            assert (code, shown["ok"], shown["verified"]) == (2, False, False), case.name
        elif expected["verdict"] == "reject":
            assert (code, shown["ok"]) == (1, False), case.name
            assert any(shown["code"] in CODES[why] for why in expected["reason"]), case.name
        elif expected["debug"]:
            assert (code, shown["code"]) == (1, "debug-enclave"), case.name
        else:
            assert (code, shown["ok"], shown["simulated"]) == (0, True, False), case.name
            assert shown["provider"] == expected["vek"]["csp_id"]
            assert shown["platform"] == (expected["vek"]["hwid"] or shown["platform"])
        fields = Report.__struct_fields__
        assert {n: shown[n] for n in fields} == {n: expected[n] for n in fields}, case.name


def test_every_real_crl_gives_its_expected_result(vectors):
    for case in cases_in(vectors / "amd-crl"):
        ark = ssl.PEM_cert_to_DER_cert(case.read("ark.pem").decode())
        assert hashlib.sha256(ark).hexdigest() == case.expected["ark_sha256"]
        for name, verdict in case.expected["certificates"].items():
            chain = case.read("ark.pem") + b"\n" + case.read(name)
            held = authenticate(AmdCollateral.from_files(chain, case.read("crl.der")), AMD_ROOT)
            assert held.is_revoked == (verdict != "OK"), (case.name, name)
            assert held.family.product == case.expected["product"]
            assert held.family.key == ("vlek" if name.startswith("asvk") else "vcek")
            assert held.is_current(case.at)
            assert f"{held.expires:%Y-%m-%dT%H:%M:%SZ}" == case.expected["next_update"]


def test_the_ask_that_amd_revoked_is_refused(vectors, genoa):
    revoked = (vectors / "amd-crl" / "genoa-2026-10-27" / "ask-revoked.pem").read_text()
    collateral = replace(genoa.amd, issuer=ssl.PEM_cert_to_DER_cert(revoked))
    files = genoa.read("report.bin"), genoa.read("vek.der")
    refused = refusal(verify_report, *files, collateral, at=genoa.at)
    assert (refused.code, "0x020001" in refused.cause) == ("revoked-platform", True)


def test_real_parts_that_do_not_belong_together_are_refused(vectors, genoa):
    milan = Case(vectors / "snp" / "milan-v3-vcek-dstack")
    vlek = Case(vectors / "snp" / "milan-v3-vlek-vmpl1-trustee")
    files = milan.read("report.bin"), milan.read("vek.der")
    for collateral, at, code in [
        (genoa.amd, milan.at, "bad-collateral"),
        (vlek.amd, vlek.at, "bad-collateral"),
        (replace(milan.amd, crl=genoa.amd.crl), milan.at, "bad-collateral"),
        (replace(milan.amd, issuer=genoa.amd.issuer), milan.at, "bad-collateral"),
        (replace(milan.amd, issuer=milan.amd.ark), milan.at, "bad-collateral"),
        (milan.amd, milan.at + timedelta(days=60), "collateral-expired"),
        (milan.amd, milan.at - timedelta(days=60), "collateral-not-yet-valid"),
    ]:
        assert refusal(verify_report, *files, collateral, at=at).code == code


@pytest.mark.slow
def test_no_byte_of_a_real_report_can_change(genoa):
    raw, vek = genoa.read("report.bin"), genoa.read("vek.der")
    changed = (flipped(raw, offset) for offset in range(len(raw)))
    codes = {refusal(verify_report, each, vek, genoa.amd, at=genoa.at).code for each in changed}
    assert codes == {"bad-signature", "malformed-report"}


def test_a_version_two_report_takes_its_product_from_the_certificate(vectors):
    case = Case(vectors / "snp" / "milan-v2-vcek-trustee")
    assert parse_report(case.read("report.bin")).product is None
    assert read_vek(case.read("vek.der")).product == "Milan"


def test_people_get_words_and_files_may_be_saved_any_way(genoa, tmp_path, capsys):
    (tmp_path / "report").write_text(genoa.read("report.bin").hex(" "), encoding="utf-16")
    (tmp_path / "vek").write_text(ssl.DER_cert_to_PEM_cert(genoa.read("vek.der")))
    (tmp_path / "ark").write_bytes(genoa.amd.ark)
    files = AMD_FILES | {"vek": tmp_path / "vek", "root": tmp_path / "ark"}
    assert main(["verify", "snp", *map(str, [tmp_path / "report", *genoa.options(**files)])]) == 0
    out = capsys.readouterr().out
    assert out.startswith("OK. The report is authentic under AMD's root.")
    assert "bootloader 10, tee 0, snp 23, microcode 25" in out


@pytest.mark.parametrize(
    ("report", "files", "words"),
    [
        ("vek.der", {}, "not an SEV-SNP report"),
        ("report.bin", {"vek": "report.bin"}, "Cannot read the VCEK or VLEK"),
        ("report.bin", {"chain": "vek.der"}, "two certificates"),
        ("report.bin", {"crl": "vek.der"}, "Cannot read AMD's CRL"),
        ("report.bin", {"crl": "absent"}, "absent"),
    ],
)
def test_the_wrong_file_is_unusable_input(genoa, capsys, report, files, words):
    options = genoa.options(**AMD_FILES | files)
    code, shown = verify(capsys, "snp", genoa.folder / report, *options)
    assert (code, shown["ok"], words in shown["reason"]) == (2, False, True), shown
