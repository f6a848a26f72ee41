"""`enclave verify tpm` on every form of file that the real tpm2-tools write."""

import base64
import json
import struct

import pytest
from tpm2_pytss import TPM2B_DIGEST, TPML_DIGEST, TPML_PCR_SELECTION

from attest.errors import BadInput, Refused
from attest.tpm.pcr_files import read_pcrs
from attest.tpm.tool_files import read_key_file
from enclave.cli.main import main
from enclave.testing import extend_pcr
from tests.attest.tpm.support import mutations, sha256, tool

SELECTION = "sha384:3,17+sha256:all"
EXTENDED = sha256(bytes(32) + sha256(b"boot")).hex()
USUAL = {"quote": "quote", "signature": "tss.sig", "ak": "tss.ak", "pcrs": "serialized"}


def save_everything(tpm, folder, key, scheme, digest):
    """One key, two quotes and the PCRs, each in every form."""

    def run(*words):
        printed = tool(tpm, *words, cwd=folder)
        tool(tpm, "flushcontext", "-t")
        return printed

    extend_pcr(tpm.tcti, 7, sha256(b"boot"))
    run("createek", "-G", "ecc", "-c", "ek.ctx")
    run("createak", "-C", "ek.ctx", "-G", key, "-s", scheme, "-g", digest, "-c", "context.ak")
    run("evictcontrol", "-c", "context.ak", "0x81010002", "-o", "evicted.ak")
    handle = ["-c", "0x81010002"]
    for form in ("tss", "tpmt", "pem", "der"):
        run("readpublic", *handle, "-f", form, "-o", f"{form}.ak", "-t", "handle.ak")
    run("getrandom", "-o", "nonce", 20)
    quote = ["quote", *handle, "-l", SELECTION, "-q", "nonce", "-g", digest, "--scheme", scheme]
    plain = ["-m", "plain.quote", "-s", "plain.sig", "-f", "plain"]
    run(*quote, *plain, "-o", "values", "-F", "values")
    (folder / "printed").write_text(run(*quote, "-m", "quote", "-s", "tss.sig", "-o", "serialized"))
    (folder / "read.printed").write_text(run("pcrread", SELECTION, "-o", "read.values"))
    run("pcrread", SELECTION, "-o", "read.serialized", "-F", "serialized")
    (folder / "values.b64").write_bytes(base64.encodebytes((folder / "values").read_bytes()))


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(**files):
        files = USUAL | {"nonce": "nonce"} | files
        options = [f"--{name}={file}" for name, file in files.items() if name != "quote"]
        code = main(["verify", "tpm", files["quote"], *options, "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("key", "scheme", "digest"),
    [
        ("ecc", "ecdsa", "sha256"),
        pytest.param("ecc", "ecdsa", "sha512", marks=pytest.mark.slow),
        pytest.param("rsa", "rsassa", "sha256", marks=pytest.mark.slow),
        pytest.param("rsa", "rsapss", "sha384", marks=pytest.mark.slow),
        ("rsa", "rsapss", "sha256"),
    ],
)
def test_every_form_gives_the_same_values(tpm, tmp_path, verify, key, scheme, digest):
    save_everything(tpm, tmp_path, key, scheme, digest)
    plain = {"quote": "plain.quote", "signature": "plain.sig"}
    pcr_files = [
        "values",
        "values.b64",
        "printed",
        "read.printed",
        "read.values",
        "read.serialized",
    ]
    for files in [
        {},
        plain,
        {"quote": "printed", "signature": "printed"},
        {"nonce": (tmp_path / "nonce").read_bytes().hex()},
        *({"pcrs": name} for name in pcr_files),
        *({"ak": f"{form}.ak"} for form in ("tpmt", "pem", "der", "context", "handle", "evicted")),
    ]:
        code, answer = verify(**files)
        assert code == 0, (files, answer)
        assert (len(answer["pcrs"]["sha256"]), answer["pcrs"]["sha256"]["7"]) == (24, EXTENDED)
        assert answer["pcrs"]["sha384"] == {"3": "00" * 48, "17": "ff" * 48}

    assert verify(signature="plain.sig")[1]["code"] == "tpm-signature"  # it is the other quote's
    assert verify(ak="ek.ctx")[1]["code"] == "not-attestation-key"
    values = (tmp_path / "values").read_bytes()
    (tmp_path / "values").write_bytes(values[::-1])
    assert verify(pcrs="values")[1]["code"] == "pcr-mismatch"
    (tmp_path / "values").write_bytes(values[:-32])
    code, answer = verify(pcrs="values")
    assert (code, "864 bytes, not 832" in answer["reason"]) == (2, True)

    outcomes = set()
    for damaged in mutations(3, (tmp_path / "context.ak").read_bytes(), 300):
        try:
            outcomes.add(type(read_key_file(damaged)))
        except Refused as refusal:
            outcomes.add(refusal.code)
    assert outcomes == {bytes, "malformed-tpm-key"}


def test_the_marshaled_form_of_newer_tools():
    """Marshaled by the TSS library, as `-F marshaled` does it. tpm2-tools 5.4 lacks that."""
    values = [sha256(bytes([index])) for index in range(10)]
    lists = [TPML_DIGEST(list(map(TPM2B_DIGEST, part))) for part in (values[:8], values[8:])]
    data = TPML_PCR_SELECTION.parse("sha256:0,1,2,3,4,5,6,7,8,9").marshal() + struct.pack(">I", 2)
    data += b"".join(each.marshal() for each in lists)
    assert read_pcrs(data) == {"sha256": dict(enumerate(values))}
    sizes = set()
    for damaged in mutations(4, data, 1000):
        try:
            sizes |= {len(value) for value in read_pcrs(damaged)["sha256"].values()}
        except BadInput:
            sizes.add(None)
    assert sizes == {32, None}
