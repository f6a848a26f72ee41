"""`enclave verify tpm|eventlog|ek`, on other people's machines and on files as people save them."""

import base64
import json
import ssl
from datetime import datetime, timedelta

import pytest

from attest.errors import BadInput, Refused
from attest.tpm import replay_event_log
from attest.tpm.certificate import Certificate
from attest.tpm.pcr_files import pcrs_to_json, read_pcrs
from attest.wire.encoding import unb64
from enclave.cli.main import main
from enclave.testing import extend_pcr
from tests.attest.tpm.support import (
    END,
    NONCE,
    ON,
    SEPARATOR,
    VARIABLE,
    cases,
    event,
    log_of,
    mutations,
    sha256,
    tool,
)
from tests.support import enclave

ZEROS = "00" * 32


@pytest.fixture
def verify(capsys):
    def run(*words):
        code = main(["verify", *map(str, words), "--json"])
        answer = json.loads(capsys.readouterr().out)
        assert answer["ok"] is (code == 0)
        assert answer["reason"]
        return code, answer

    return run


def quote_words(folder, nonce, ak="ak.pem", pcrs="expected.json"):
    files = ["--signature", folder / "signature.bin", "--ak", folder / ak, "--pcrs", folder / pcrs]
    return ["tpm", folder / "quote.bin", *files, "--nonce", nonce]


def test_real_quotes(vectors, verify):
    for folder, expected in cases(vectors, "tpm-quote"):
        for ak in folder.glob("ak.*"):
            words = quote_words(folder, expected["nonce"], ak.name)
            if (folder / "eventlog.bin").exists():
                words += ["--eventlog", folder / "eventlog.bin"]
            if "sha1" in (expected["signature_hash"], *expected["pcrs"]):
                code, answer = verify(*words)
                assert (code, answer["code"]) == (1, "weak-hash"), folder
                words.append("--allow-sha1")
            code, answer = verify(*words)
            assert (code, answer["pcrs"]) == (0, expected["pcrs"]), folder
            assert (answer["secure_boot"] is not None) == ("--eventlog" in words), folder
        assert verify(*words, "--nonce", "abcd")[1]["code"] == "tpm-nonce"
        another_boot = vectors / "eventlog" / "glinux-alex" / "eventlog.bin"
        assert verify(*words, "--eventlog", another_boot)[1]["code"] == "event-log-mismatch"


def test_real_event_logs(vectors, verify):
    for folder, expected in cases(vectors, "eventlog"):
        code, answer = verify("eventlog", folder / "eventlog.bin")
        assert (code, answer["secure_boot"]) == (0, expected["secure_boot"]), folder
        assert answer["startup_locality"] == expected.get("startup_locality", 0), folder
        for bank, values in expected["pcrs"].items():
            assert values.items() <= answer["pcrs"][bank].items(), folder


def test_real_ek_certificates(vectors, verify, tpm_vendor, tmp_path):
    (tmp_path / "other").write_bytes(tpm_vendor.root)
    for folder, expected in cases(vectors, "ek"):
        at = datetime.fromisoformat(expected["not_before"]) + timedelta(days=1)
        words = ["ek", folder / "ek.der", "--at", at.isoformat(), "--roots"]
        code, answer = verify(*words, folder / "chain.pem")
        assert code == 0, answer
        assert int(answer["serial"], 16) == int(expected["serial"], 16)
        is_root = expected["issuer"] == expected["subject"]
        assert answer["role"] == ("authority" if is_root else "endorsement-key")
        assert verify(*words, tmp_path / "other")[1]["code"] == "untrusted-ek"


@pytest.mark.parametrize(
    ("pattern", "parse", "count"),
    [
        ("eventlog/*/eventlog.bin", lambda data: replay_event_log(data).secure_boot, 20),
        ("ek/*/ek.der", lambda data: Certificate.parse(data, "it"), 200),
    ],
)
def test_damaged_real_evidence_is_read_or_refused(vectors, pattern, parse, count):
    refusals = 0
    for path in sorted(vectors.glob(pattern)):
        for damaged in mutations(path.parent.name, path.read_bytes(), count):
            try:
                parse(damaged)
            except Refused:
                refusals += 1
    assert refusals > count


@pytest.fixture
def saved_quote(evidence, tmp_path):
    def save(spell=bytes):
        quote = evidence["tpm_quote"]
        parts = {"quote.bin": quote["message"], "signature.bin": quote["signature"]}
        for name, value in (parts | {"ak": evidence["ak_public"]}).items():
            (tmp_path / name).write_bytes(spell(unb64(value)))
        pcrs = {"sha256": dict(enumerate(quote["pcrs"])), "sha1": {7: "00" * 20}}
        (tmp_path / "pcrs").write_text(json.dumps(pcrs))
        return quote_words(tmp_path, f"0x{NONCE.hex().upper()}", "ak", "pcrs")

    return save


@pytest.mark.parametrize(
    "spell", [bytes, base64.encodebytes, lambda raw: raw.hex().encode("utf-16")]
)
def test_a_quote_in_any_spelling(saved_quote, verify, spell):
    code, answer = verify(*saved_quote(spell))
    assert (code, list(answer["pcrs"]), answer["unverified_pcrs"]) == (0, ["sha256"], ["sha1:7"])


def test_what_tpm2_tools_save_is_read_as_it_is(tpm, identity, tmp_path):
    key = ["-c", hex(identity.ak_handle)]
    files = ["-m", "quote.bin", "-s", "signature.bin"]
    tool(tpm, "quote", *key, "-l", "sha256:0,7", "-q", "abcd", *files, cwd=tmp_path)
    tool(tpm, "readpublic", *key, "-o", tmp_path / "ak")
    (tmp_path / "pcrs").write_text(tool(tpm, "pcrread", "sha256:0,7"))
    done = enclave("verify", *quote_words(tmp_path, "abcd", "ak", "pcrs"))
    assert done.returncode == 0, done.stderr
    assert f"Secure Boot: not known\n  sha256:\n     0: {ZEROS}\n     7: {ZEROS}\n" in done.stdout


def quote_with_tools(tpm, folder, key, selection, *options):
    files = ["-m", "quote.bin", "-s", "signature.bin", "-o", "pcrs"]
    tool(tpm, "quote", "-c", key, "-l", selection, "-q", "abcd", *files, *options, cwd=folder)
    tool(tpm, "flushcontext", "-t")
    tool(tpm, "readpublic", "-c", key, "-o", "ak", cwd=folder)
    return quote_words(folder, "abcd", "ak", "pcrs")


@pytest.mark.parametrize("kind", ["rsa2048:rsassa-sha256", "ecc384:ecdsa-sha384"])
def test_a_plain_signature_and_tpm2_quotes_own_pcr_file(tpm, tmp_path, verify, kind):
    attributes = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign|noda"
    tool(tpm, "createprimary", "-G", f"{kind}:null", "-a", attributes, "-c", tmp_path / "key")
    options = ["-f", "plain", "-g", kind.partition("-")[2]]
    words = quote_with_tools(tpm, tmp_path, "key", "sha384:3,17+sha256:all", *options)
    code, answer = verify(*words)
    assert (code, len(answer["pcrs"]["sha256"])) == (0, 24)
    assert answer["pcrs"]["sha384"] == {"3": "00" * 48, "17": "ff" * 48}

    sizes = set()
    for damaged in mutations(6, (tmp_path / "pcrs").read_bytes(), 500):
        try:
            sizes |= {len(value) for value in read_pcrs(damaged).get("sha256", {}).values()}
        except BadInput:
            sizes.add(None)
    assert sizes == {32, None}

    signature = (tmp_path / "signature.bin").read_bytes()
    (tmp_path / "signature.bin").write_bytes(signature[:-1] + bytes([signature[-1] ^ 1]))
    assert verify(*words)[1]["code"] == "tpm-signature"


def test_a_whole_log_from_a_machine_whose_pcrs_moved_on(tpm, identity, tmp_path, verify):
    boot = [(7, VARIABLE, ON), (7, SEPARATOR, END), (11, 13, b"kernel")]
    for pcr, _, data in [*boot, (11, 13, b"measured after boot")]:
        extend_pcr(tpm.tcti, pcr, sha256(data))
    (tmp_path / "log").write_bytes(log_of(*[event(*each) for each in boot]))
    words = quote_with_tools(tpm, tmp_path, hex(identity.ak_handle), "sha256:all")
    words += ["--eventlog", tmp_path / "log"]
    code, answer = verify(*words)
    assert (code, answer["code"]) == (1, "event-log-mismatch")
    assert "--moved-pcr" in answer["remedy"]

    code, answer = verify(*words, "--moved-pcr", 11)
    assert (code, answer["secure_boot"], answer["explained_pcrs"]) == (0, True, ["sha256:7"])
    assert verify(*words, "--moved-pcr", 11, "--moved-pcr", 7)[1]["code"] == "event-log-mismatch"


@pytest.mark.parametrize("name", ["signature.bin", "ak", "pcrs"])
def test_the_wrong_file_is_unusable_input(saved_quote, verify, tmp_path, name):
    words = saved_quote()
    for content in (b"", b"\x00\x01\x02", b"some words."):
        (tmp_path / name).write_bytes(content)
        assert verify(*words)[0] == 2
        assert verify("eventlog", tmp_path / name)[0] == 2
        assert verify("ek", tmp_path / name, "--roots", tmp_path / name)[0] == 2


def test_an_ek_certificate_in_any_spelling(identity, tpm_vendor, verify, tmp_path):
    der, chain = identity.ek_certificate, identity.ek_chain[0]
    (tmp_path / "root").write_text(ssl.DER_cert_to_PEM_cert(tpm_vendor.root))
    (tmp_path / "key").write_bytes(identity.ek_public)
    pem = "".join(map(ssl.DER_cert_to_PEM_cert, (der, chain)))
    from_nv = b"\x10\x01\x00\x00\x00\x10\x02" + der + chain + b"\xff" * 99
    for content in (der + chain, pem.encode("utf-16"), from_nv, base64.b64encode(from_nv)):
        (tmp_path / "ek").write_bytes(content)
        words = ["ek", tmp_path / "ek", "--roots", tmp_path / "root", "--ek", tmp_path / "key"]
        code, answer = verify(*words)
        assert (code, answer.get("model")) == (0, "swtpm"), answer


@pytest.mark.parametrize(
    "text",
    [
        f'\ufeff{{"SHA-256": {{"07": "0x{ZEROS}"}}}}\r\n',
        f'{{"ok": true, "pcrs": {{"sha256": {{"7": "{ZEROS}"}}}}}}',
        f"---\n  sha1:\r\n  sha256:\r\n    7 : 0x{ZEROS}  # Secure Boot\r\n",
    ],
)
def test_pcr_files_as_people_save_them(text):
    assert read_pcrs(text.encode()) == {"sha256": {7: bytes(32)}}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("{}", "no PCR values"),
        ("[]", "not grouped"),
        ('{"sha256": ', "not valid JSON"),
        ('{"md5": {"7": "00"}}', "not a PCR bank"),
        ('{"sha256": {"24": "00"}}', "not a PCR"),
        ('{"sha256": {"7": 0}}', "not 64 hex digits"),
        (f'{{"sha256": {{"7": "{ZEROS}", "7": "{"11" * 32}"}}}}', "two different values"),
        (f"7: {ZEROS}", "line 1"),
    ],
)
def test_unusable_pcr_files_say_why(text, why):
    with pytest.raises(BadInput, match=why):
        read_pcrs(text.encode())


def test_a_damaged_pcr_file_is_read_or_turned_down():
    text = json.dumps(pcrs_to_json({"sha1": {0: bytes(20), 7: bytes(20)}})).encode()
    sizes = set()
    for damaged in mutations(5, text, 2000):
        try:
            sizes |= {len(value) for value in read_pcrs(damaged)["sha1"].values()}
        except BadInput:
            sizes.add(None)
    assert sizes == {20, None}
