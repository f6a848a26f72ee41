"""`enclave verify receipt`, and its page."""

import json
import socket
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from attest.errors import Refused
from attest.receipts import Reported
from attest.wire.encoding import unb64
from enclave.backends.measuring import read_bundle
from enclave.cli.main import main
from enclave.cli.unseal import _remarks
from enclave.config import Agent, NetworkRule
from enclave.owner.opening import Origin
from enclave.owner.receipt_page import receipt_page
from tests.attest.broker.harness import MEASUREMENT
from tests.attest.receipts.support import INPUT, OUTPUT, call, observing, with_evidence
from tests.enclave.builder.support import tiny_bundle

TRUST = ["--broker", "identity.json", "--root", "root.pem"]
OUR_ATTRIBUTES = {"lang", "charset", "name", "content", "http-equiv", "class", "scope", "open"}
HOSTILE = "</td></pre></title><script>alert(1)</script><img src=x>\"'\nOK.\x1b[2J\u202e"


@pytest.fixture
def verify(owner, receipt, tmp_path, monkeypatch, capsys):
    """Runs the command in an auditor's folder, with no way to open a connection."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "__init__", None)
    Path("identity.json").write_bytes(owner.identity.to_json())
    Path("root.pem").write_text(owner.vendor.root_ca.certificate_pem)
    Path("in=1.age").write_bytes(INPUT)
    Path("out.age").write_bytes(OUTPUT)

    def run(*words, of=receipt, trust=TRUST):
        Path("receipt.json").write_bytes(of if isinstance(of, bytes) else owner.sign(of))
        code = main(["verify", "receipt", "receipt.json", *trust, *words])
        return code, *capsys.readouterr()

    return run


class Page(HTMLParser):
    def __init__(self, path="page.html"):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        if text.strip() and self.lasttag != "style":
            self.texts.append(text)


def test_it_says_simulated_first_and_what_it_did_not_check(verify):
    code, out, _ = verify("--input", "in=1.age", "--html", "page.html")
    assert code == 0
    assert out.startswith("SIMULATED")
    for words in ["ok Inputs", "-- Outputs", "-- Code", "is the broker's word", "Reported by"]:
        assert words in out
    title, banner, *rest = Page().texts
    assert (title[:9], banner) == ("SIMULATED", "SIMULATED")
    assert {"Verified as a simulation", "Not checked", "api.example.com port 443"} < set(rest)


def test_only_a_simulated_receipts_page_says_so(owner, receipt):
    page = receipt_page(replace(owner.verify(receipt), simulated=False), "0" * 64)
    assert "<strong>Verified</strong>" in page
    assert "SIMULATED" not in page


def test_a_refusal_replaces_the_page_and_shows_none_of_the_claims(verify):
    verify("--html", "page.html")
    code, out, err = verify("--html", "page.html", trust=TRUST[:2])
    assert (code, out[:9]) == (1, "SIMULATED")
    assert "simulated-root.pem as --root" in err
    assert "Not verified" in Page().texts
    assert "triage" not in Path("page.html").read_text() + out


def test_json_is_one_object_whatever_the_outcome(verify, owner, receipt):
    code, out, _ = verify("--json", "--output", "/out/=out.age", "--job", "job-1")
    answer = json.loads(out)
    assert (code, answer["ok"], answer["simulated"]) == (0, True, True)
    assert answer["quote"]["mrenclave"] == answer["observed_by_broker"]["measurement"]
    assert answer["asserted_by_enclave"]["exit_status"] == 0
    assert [each["subject"] for each in answer["checks"] if not each["passed"]] == [
        "Code",
        "Inputs",
    ]

    code, out, _ = verify("--json", "--output", "in=1.age")
    assert (code, json.loads(out)["ok"], json.loads(out)["code"]) == (1, False, "output-mismatch")
    code, out, _ = verify("--json", of=owner.sign(receipt)[:-50])
    assert (code, json.loads(out)["ok"]) == (2, False)


def test_a_bundle_ties_the_manifest_to_the_measurement(verify, owner):
    settings = msgspec.structs.asdict(owner.config)
    quote = {"measurement": read_bundle(tiny_bundle(Path("a.bundle"), **settings)).measurement}
    code, out, _ = verify("--bundle", "a.bundle", of=owner.run(quote=quote))
    assert (code, "manifest included" in out) == (0, True)

    kinder = msgspec.json.encode(replace(owner.config, network=())).decode()
    code, _, err = verify("--bundle", "a.bundle", of=owner.run(quote=quote, manifest=kinder))
    assert (code, "The run's manifest digest is" in err) == (1, True)
    code, _, err = verify("--bundle", "a.bundle")
    assert (code, f"measurement is {MEASUREMENT}, not {quote['measurement']}" in err) == (1, True)
    assert verify("--measurement", MEASUREMENT.upper())[0] == 0
    assert verify("--measurement", quote["measurement"])[0] == 1


def test_the_auditor_can_supply_the_tpms_key(verify, owner, receipt):
    sent = json.loads(receipt.observed.evidence.additional_evidence)["tpm"]
    Path("ak.der").write_bytes(unb64(sent["ak_public"]))
    Path("ak.pub").write_bytes(owner.machine.keys.ak_public)
    for name in ("ak.der", "ak.pub"):
        assert "The given TPM key" in verify("--ak", name)[1]
    assert verify("--ak", "ak.der", of=observing(receipt, host=None))[0] == 1


def test_an_authentic_receipt_of_a_bad_run_calls_for_attention(verify, owner):
    closing = {"ending": "raised", "exit_status": 1, "failures": ["no output was written"]}
    run = owner.run(closing=closing, calls=(call(refusal="budget-spent"),), tcb_status="OutOfDate")
    run = with_evidence(run, collateral=owner.collateral(tcb_status="OutOfDate"))
    code, _, err = verify(of=run)
    assert (code, "--accept-tcb UpToDate,OutOfDate" in err) == (1, True)
    code, out, _ = verify("--accept-tcb", "any", of=run)
    assert (code, out.count("Attention: ")) == (3, 4)


@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        ({}, 0),
        ({"exit_status": 1}, 3),
        ({"ending": "raised", "exit_status": 1}, 3),
        ({"ending": "terminated", "exit_status": 143}, 3),
        ({"ending": "crashed", "exit_status": 139}, 3),
        ({"failures": ["no output was written"]}, 3),
    ],
)
def test_a_failed_run_never_passes_for_a_success(verify, owner, closing, expected):
    run, failed = owner.run(closing=closing), bool(expected)
    code, out, _ = verify("--html", "page.html", of=run)
    assert (code, "\nOK." in out, "\nFAILED." in out) == (expected, not failed, failed)
    assert ("Authentic, but the run failed" in Page().texts) == failed
    code, out, _ = verify("--json", of=run)
    assert (code, json.loads(out)["ok"], json.loads(out)["run_failed"]) == (expected, True, failed)


def test_a_late_close_calls_for_attention(verify, receipt):
    code, out, _ = verify("--html", "page.html", of=observing(receipt, closed_late=True))
    assert (code, "Attention: The run closed late" in out) == (0, True)
    assert "Later it finished normally" in "".join(Page().texts)


@pytest.mark.parametrize("readable", [True, False])
def test_an_agents_text_stays_text_on_the_page_and_the_terminal(verify, owner, readable):
    config = replace(
        owner.config,
        agent=Agent("triage", HOSTILE, env={"A": HOSTILE}),
        network=(NetworkRule("example.com", why=HOSTILE),),
    )
    run = owner.run(
        manifest=msgspec.json.encode(config).decode() if readable else HOSTILE,
        closing={"outputs": {HOSTILE: "0" * 64}, "failures": [HOSTILE]},
        calls=(call(path=HOSTILE, method=HOSTILE, host=HOSTILE),),
    )
    run = replace(run, reported=Reported(backend=HOSTILE, args=(HOSTILE,)))
    for words, expected in [([], 3), (["--output", "out.age"], 1)]:
        code, out, err = verify("--html", "page.html", *words, of=run)
        page = Page()
        assert code == expected
        assert page.tags.isdisjoint({"script", "img", "a", "link", "iframe"})
        assert page.attributes <= OUR_ATTRIBUTES
        assert "<script>alert(1)</script>" in "".join(page.texts)
        assert not {"\x1b", "\u202e"} & set(out + err + "".join(page.texts))
        assert (out + err).count("\nOK.") == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--html", "receipt.json"], "is not an .html file"),
        (["--html", "missing/page.html"], "Cannot write"),
        (["--input", "."], "not the folder"),
        (["--input", "/data=absent"], "Cannot read absent"),
        (["--measurement", ""], "64 hex digits"),
        (["--bundle", "out.age"], "not a usable bundle"),
        (["--ak", "out.age"], "attestation key"),
        (["--dev"], "not allowed with"),
    ],
)
def test_unusable_input_is_explained(verify, words, message):
    code, out, err = verify(*words)
    assert (code, out) == (2, "")
    assert message in err


def test_nothing_is_trusted_by_default(verify, monkeypatch):
    monkeypatch.setenv("ENCLAVE_HOME", "nowhere")
    assert "--broker" in verify(trust=[])[2]
    assert "no development broker" in verify(trust=["--dev"])[2]


def test_a_damaged_receipt_leaves_no_page_that_says_verified(verify, owner, receipt):
    verify("--html", "page.html")
    assert verify("--html", "page.html", of=owner.sign(receipt)[:-50])[0] == 2
    assert "Not verified" in Page().texts


def test_refused_and_unlisted_calls_do_not_pass_for_allowed_ones(verify, owner):
    stray = call(host="evil.example", status=None, refusal="host-not-allowed")
    out = verify(of=owner.run(calls=(call(), stray)))[1]
    assert "1 to api.example.com with model-key\n" in out
    assert "1 to evil.example with model-key, refused or cut short: host-not-allowed" in out
    assert "Attention: The receipt leaves out 7" in verify(of=owner.run(calls_unlisted=7))[1]


@pytest.mark.parametrize("has_output", [True, False])
def test_an_agents_failure_adds_no_line_to_what_unseal_says(owner, has_output):
    run = owner.run(closing={"failures": [HOSTILE]} | ({} if has_output else {"outputs": {}}))
    try:
        said = _remarks(Origin(run).at(None).receipt)[0]
    except Refused as refusal:
        said = refusal.cause
    assert "\\nOK." in said
