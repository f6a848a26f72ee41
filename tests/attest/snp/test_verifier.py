"""Each step of the argument, against a simulator that lies with good signatures."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from asn1crypto import core
from msgspec.structs import replace

from attest.errors import BadInput, Refused
from attest.evidence.vm import MAX_EVIDENCE_BYTES, SnpEvidence
from attest.snp import AMD_ROOT, AmdCollateral, parse_report, verify_report
from attest.snp.chains import CHIP_ID_OID, PRODUCT_OID, PROVIDER_OID
from attest.snp.collateral import MAX_CRL_BYTES
from attest.snp.report import SIGNED_BYTES
from sim.snp.chip import DEBUG, MIGRATE_MA, USUAL_POLICY, Chip
from sim.snp.vendor import TCB, AmdVendor
from tests.attest.sgx.support import NOW, flipped, mutated, refusal
from tests.attest.snp.support import chain_pem, verify
from tests.vms import amd

DIGEST = bytes(range(48))


def judge(chip, vendor=None, *, raw=None, collateral=None, root=None, at=NOW, **fields):
    vendor = vendor or amd()
    raw = raw or chip.report(measurement=DIGEST, report_data=b"hello", **fields)
    collateral = collateral or vendor.collateral(at=NOW)
    return verify_report(raw, chip.vek, collateral, at=at, root=root or vendor.root)


@pytest.fixture(scope="module")
def chip():
    return amd().make_chip()


@pytest.fixture(scope="module")
def cloud():
    return amd().with_new_issuer("vlek")


@pytest.mark.parametrize("version", [2, 3, 4, 5])
@pytest.mark.parametrize("product", ["Genoa", "Turin"])
def test_every_version_verifies_in_each_layout(product, version):
    vendor = amd() if product == "Genoa" else amd(product)
    chip = vendor.make_chip()
    report = judge(chip, vendor, version=version, vmpl=1)
    assert (report.product, report.measurement, report.vmpl) == (product, DIGEST.hex(), 1)
    assert (report.reported_tcb, report.platform) == (chip.tcb, chip.chip_id.hex())
    assert ("fmc" in report.launch_tcb) == (product == "Turin")


@pytest.mark.parametrize("part", TCB)
def test_a_key_from_old_firmware_cannot_claim_a_newer_part(part):
    old = amd("Turin").make_chip(tcb=TCB | {part: TCB[part] - 1})
    refused = refusal(judge, replace(old, tcb=TCB), amd("Turin"))
    assert (refused.code, f"{part} {TCB[part] - 1}" in refused.cause) == (
        "certificate-mismatch",
        True,
    )


def test_one_chips_key_cannot_claim_another_chip_or_product(chip):
    assert refusal(judge, replace(chip, chip_id=b"\1" * 64)).code == "certificate-mismatch"
    assert "names a Milan chip" in refusal(judge, replace(chip, product="Milan")).cause
    posing = amd().make_chip(extensions={PRODUCT_OID: core.IA5String("Milan-B0").dump()})
    assert refusal(judge, replace(posing, product="Milan")).code == "bad-collateral"


def test_a_blank_chip_id_leaves_the_certificate_to_name_the_chip(chip):
    assert judge(replace(chip, chip_id=b"")).platform == chip.chip_id.hex()


def test_a_chip_id_may_be_wrapped_in_der():
    chip = amd().make_chip(extensions={CHIP_ID_OID: core.OctetString(b"\7" * 64).dump()})
    assert judge(replace(chip, chip_id=b"\7" * 64)).platform == "07" * 64


def test_a_vlek_names_its_provider_whatever_chip_it_claims(chip, cloud):
    honest = cloud.make_chip()
    reports = [judge(each, cloud) for each in (honest, replace(honest, chip_id=chip.chip_id))]
    assert reports[0].platform == reports[1].platform != chip.chip_id.hex()
    assert reports[0].provider == "CN=cloud.example"
    assert judge(cloud.make_chip(provider="CN=other"), cloud).platform != reports[0].platform


def test_each_kind_of_key_has_its_own_issuer(chip, cloud):
    assert "a VLEK signed it" in refusal(judge, replace(chip, is_vlek=True)).cause
    assert refusal(judge, cloud._replace(kind="vcek").make_chip()).code == "untrusted-root"
    assert refusal(judge, cloud.make_chip()).code == "bad-collateral"
    both = amd().make_chip(extensions={PROVIDER_OID: core.IA5String("CN=x").dump()})
    assert refusal(judge, both).code == "malformed-certificate"


@pytest.mark.parametrize(
    ("policy", "code"), [(DEBUG, "debug-enclave"), (MIGRATE_MA, "migration-agent")]
)
def test_a_guest_that_is_open_to_its_host_is_refused(chip, policy, code):
    assert refusal(judge, chip, policy=USUAL_POLICY | policy).code == code


def test_a_report_that_names_no_signer_is_refused(chip):
    body = chip.report(measurement=DIGEST, report_data=b"")[:SIGNED_BYTES]
    assert "no key signed it" in refusal(judge, chip, raw=chip.sign(flipped(body, 0x48, 28))).cause


def test_a_simulated_or_home_made_hierarchy_is_refused(chip):
    assert refusal(judge, chip, root=AMD_ROOT).code == "untrusted-root"
    assert refusal(judge, chip, root=amd("Turin").root).code == "untrusted-root"
    own_ask = amd()._replace(ark=amd("Turin").ark).with_new_issuer()
    borrowed = replace(amd().collateral(at=NOW), issuer=own_ask.issuer.der)
    assert refusal(judge, own_ask.make_chip(), collateral=borrowed).code == "bad-collateral"


def test_what_is_remembered_of_a_chip_outlives_no_date_revocation_or_signature(chip):
    brief = amd().collateral(at=NOW, lifetime=timedelta(days=1))
    judge(chip, collateral=brief)
    late = NOW + timedelta(days=1)
    assert refusal(judge, chip, collateral=brief, at=late).code == "collateral-expired"
    raw = flipped(chip.report(measurement=DIGEST, report_data=b""), 0x50)
    assert refusal(judge, chip, collateral=brief, raw=raw).code == "bad-signature"
    revoking = amd().collateral(at=NOW, revoked=[amd().issuer])
    assert refusal(judge, chip, collateral=revoking).code == "revoked-platform"
    assert "of the VCEK expired" in refusal(judge, amd().make_chip(not_after=NOW)).cause
    with pytest.raises(BadInput, match="time zone"):
        judge(chip, at=NOW.replace(tzinfo=None))


def test_the_simulator_survives_being_stored(chip):
    assert judge(Chip.from_json(chip.to_json()), AmdVendor.from_json(amd().to_json()))


def test_the_command_says_when_it_is_simulated(chip, tmp_path, capsys):
    collateral = amd().collateral(at=datetime.now(UTC))
    files = {"vek": chip.vek, "chain": chain_pem(collateral), "crl": collateral.crl}
    files |= {"root": amd().root, "report": chip.report(measurement=DIGEST, report_data=b"")}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    *options, root, report = [f"--{name}={tmp_path / name}" for name in files]
    words = ["snp", report.partition("=")[2], *options]
    assert verify(capsys, *words)[1]["code"] == "untrusted-root"
    code, shown = verify(capsys, *words, root)
    assert (code, shown["simulated"], "SIMULATED" in shown["reason"]) == (0, True, True)


def test_every_input_has_a_limit():
    assert "limit" in refusal(SnpEvidence.from_bytes, bytes(MAX_EVIDENCE_BYTES + 1)).cause
    assert refusal(parse_report, bytes(1185)).code == "malformed-report"
    with pytest.raises(BadInput, match="limit"):
        AmdCollateral.from_files(chain_pem(amd().collateral()), b"\xff" * (MAX_CRL_BYTES + 1))


@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_no_mutation_crashes_the_verifier_or_changes_what_it_proves(chip, rounds):
    raw, good = chip.report(measurement=DIGEST, report_data=b"hello"), amd().collateral(at=NOW)
    random, codes, proved = Random(rounds), set(), judge(chip, raw=raw)
    for _ in range(rounds):
        parts = {"raw": raw, "vek": chip.vek, "ark": good.ark, "issuer": good.issuer}
        parts["crl"] = good.crl
        name = random.choice(list(parts))
        parts[name] = mutated(parts[name], random)
        files = parts.pop("raw"), parts.pop("vek"), AmdCollateral(**parts)
        try:
            assert verify_report(*files, at=NOW, root=amd().root) == proved
        except Refused as refused:
            codes.add(refused.code)
        with suppress(BadInput):
            AmdCollateral.from_json(mutated(good.to_json(), random))
    assert codes >= {"malformed-report", "malformed-certificate", "bad-signature", "bad-collateral"}
