"""An enclave's attributes lie outside its measurement, so the host chooses them."""

import json

import pytest

from attest.sgx import QuoteVerifier, verify_quote
from enclave.cli.main import main
from tests.attest.broker.harness import Machine
from tests.attest.receipts.support import Owner, with_evidence
from tests.attest.sgx.support import NOW, UNSAFE_ATTRIBUTES, quote_of, refusal, with_flags


@pytest.mark.parametrize(("flags", "name"), UNSAFE_ATTRIBUTES)
def test_unsafe_attributes_are_refused_even_from_a_known_platform(
    vendor, platform, collateral, flags, name
):
    verifier, good = QuoteVerifier(vendor.root), quote_of(platform)
    verifier.verify(good, collateral, at=NOW)
    bad = with_flags(platform, good, flags)
    for refused in (
        refusal(verifier.verify, bad, collateral, at=NOW),
        refusal(verify_quote, bad, collateral, at=NOW, root=vendor.root),
    ):
        assert refused.code == "unsafe-enclave"
        assert name in refused.cause


@pytest.mark.parametrize("flags", [0x05, 0x85, 0x405])  # plain, with KSS, with AEX-Notify
def test_harmless_attributes_pass(vendor, platform, collateral, flags):
    quote = with_flags(platform, quote_of(platform), flags)
    assert verify_quote(quote, collateral, at=NOW, root=vendor.root).tcb_status == "UpToDate"


def test_a_receipts_quote_is_held_to_the_same_attributes(vendor, platform):
    owner = Owner(vendor, Machine(None, None, None, platform))
    receipt = owner.run(quote={"tpm": False})
    owner.verify(receipt)
    for flags, name in UNSAFE_ATTRIBUTES:
        quote = with_flags(platform, receipt.observed.evidence.quote, flags)
        refused = refusal(owner.verify, with_evidence(receipt, quote=quote))
        assert (refused.code, name in refused.cause) == ("unsafe-enclave", True)


def test_the_command_refuses_the_provisioning_key(vendor, platform, collateral, tmp_path, capsys):
    files = {
        "quote": with_flags(platform, quote_of(platform), 0x15),
        "collateral": collateral.to_json(),
        "root": vendor.root,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    options = [f"--{name}={tmp_path / name}" for name in ("collateral", "root")]
    words = ["verify", "quote", str(tmp_path / "quote"), *options, f"--at={NOW:%F}", "--json"]
    assert main(words) == 1
    assert json.loads(capsys.readouterr().out)["code"] == "unsafe-enclave"
