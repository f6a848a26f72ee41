"""The host's quoter."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from attest.errors import BadInput, Unavailable
from attest.tpm import TpmPublic, verify_tpm_quote
from attest.wire.encoding import unb64
from enclave.host.tpm import checks, quoting
from enclave.host.tpm.quoting import TpmQuoter
from enclave.testing import extend_pcr
from sim.tpm.software import SoftwareTpm
from tests.attest.tpm.support import (
    END,
    NONCE,
    ON,
    SEPARATOR,
    VARIABLE,
    arguments_of,
    event,
    log_of,
    quote_of,
    sha256,
    tool,
)


def python(code, *arguments):
    env = {name: value for name, value in os.environ.items() if name != "TSS2_LOG"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_evidence_has_the_shape_of_kbs(evidence, identity):
    assert evidence.keys() == {"ak_public", "tpm_quote"}
    assert evidence["tpm_quote"].keys() == {"message", "signature", "pcrs"}
    assert unb64(evidence["ak_public"]) == TpmPublic.parse(identity.ak_public).spki
    assert evidence["tpm_quote"]["pcrs"] == ["00" * 32] * 17 + ["ff" * 32] * 6 + ["00" * 32]


def test_threads_each_get_their_own_quote(tpm, identity):
    nonces = [sha256(bytes([number])) for number in range(40)]
    with closing(TpmQuoter(tpm.tcti, identity.ak_handle)) as quoter, ThreadPoolExecutor(8) as pool:
        for nonce, evidence in zip(nonces, pool.map(quoter.quote, nonces), strict=True):
            assert len(verify_tpm_quote(**arguments_of(evidence, nonce)).pcrs["sha256"]) == 24
    with pytest.raises(Unavailable, match="closed"):
        quoter.quote(NONCE)


def disturb(monkeypatch, tpm, times):
    """Extend PCR 10 on both sides of a quote, as the kernel's IMA may."""
    quote, remaining = quoting._Session.quote, iter(range(times))

    def disturbed(*request):
        if next(remaining, None) is None:
            return quote(*request)
        extend_pcr(tpm.tcti, 10, bytes(32))
        signed = quote(*request)
        extend_pcr(tpm.tcti, 10, bytes(32))
        return signed

    monkeypatch.setattr(quoting._Session, "quote", disturbed)


def test_values_kept_from_the_last_quote_never_hide_a_change(tpm, identity):
    with closing(TpmQuoter(tpm.tcti, identity.ak_handle)) as quoter:
        quoter.quote(NONCE)
        extend_pcr(tpm.tcti, 7, bytes(32))
        verified = verify_tpm_quote(**arguments_of(quoter.quote(NONCE)))
    assert verified.pcrs["sha256"][7] == sha256(bytes(64))


def test_a_pcr_that_moves_is_read_again(tpm, identity, monkeypatch):
    disturb(monkeypatch, tpm, times=1)
    verified = verify_tpm_quote(**arguments_of(quote_of(tpm, identity)))
    assert verified.pcrs["sha256"][10] == sha256(sha256(bytes(64)) + bytes(32))


def test_a_pcr_that_never_rests_fails_one_quote_only(tpm, identity, monkeypatch):
    disturb(monkeypatch, tpm, times=8)
    with closing(TpmQuoter(tpm.tcti, identity.ak_handle)) as quoter:
        with pytest.raises(Unavailable, match="changed during each of 8 attempts"):
            quoter.quote(NONCE)
        assert verify_tpm_quote(**arguments_of(quoter.quote(NONCE))).pcrs


def test_the_firmware_log_goes_with_its_own_tpm_less_what_has_moved_on(
    tpm, identity, tmp_path, monkeypatch
):
    boot = [(7, VARIABLE, ON), (7, SEPARATOR, END), (11, 13, b"kernel")]
    for pcr, _, data in [*boot, (11, 13, b"measured by systemd after boot")]:
        extend_pcr(tpm.tcti, pcr, sha256(data))
    (tmp_path / "log").write_bytes(log_of(*[event(*each) for each in boot]))
    monkeypatch.setattr(quoting, "FIRMWARE_LOG", tmp_path / "log")
    assert "event_log" not in quote_of(tpm, identity)

    monkeypatch.setattr(quoting, "_FIRST_CHIP", [tpm.tcti])
    evidence = quote_of(tpm, identity)
    verified = verify_tpm_quote(**arguments_of(evidence), event_log=unb64(evidence["event_log"]))
    assert verified.secure_boot is True

    (tmp_path / "log").write_bytes(b"not a log")
    assert "event_log" not in quote_of(tpm, identity)
    (tmp_path / "log").unlink()
    assert "event_log" not in quote_of(tpm, identity)


def test_failures_say_what_to_do(tpm, identity, tmp_path):
    with pytest.raises(Unavailable, match=r"(?s)attestation key at 0x81018007.*enclave enrol"):
        TpmQuoter(tpm.tcti, 0x81018007)
    with pytest.raises(Unavailable, match="has no TPM"):
        TpmQuoter(f"device:{tmp_path}/tpmrm0", identity.ak_handle)
    with pytest.raises(BadInput, match="PCR from 0 to 23"):
        extend_pcr(tpm.tcti, 24, bytes(32))
    quoter = TpmQuoter(tpm.tcti, identity.ak_handle)
    with closing(quoter), pytest.raises(BadInput, match="at most 32 bytes"):
        quoter.quote(bytes(33))


def test_a_tpm_without_a_sha256_bank_says_so(tpm_state, identity, tmp_path):
    shutil.copytree(tpm_state, tmp_path / "state")
    with SoftwareTpm(tmp_path / "state", persist=True) as tpm:
        tool(tpm, "pcrallocate", "sha1:all+sha256:none")
    with SoftwareTpm(tmp_path / "state") as tpm, pytest.raises(Unavailable, match="not active"):
        quote_of(tpm, identity)


def test_quoting_is_light_and_quiet_and_leaves_the_full_library_usable(tpm, identity):
    done = python(
        """
import sys
from attest.errors import Unavailable
from enclave.host.tpm.quoting import TpmQuoter
import sim.tpm.software

quoter = TpmQuoter(sys.argv[1], int(sys.argv[2]))
quoter.quote(b"")
try:
    TpmQuoter(sys.argv[1], 0x81018007)
except Unavailable:
    print(sorted({"tpm2_pytss", "asn1crypto", "cryptography.x509"} & sys.modules.keys()))
from enclave.host.tpm.enrolment import endorsement
print(endorsement(sys.argv[1]).ak_handle, len(quoter.quote(b"")["tpm_quote"]["pcrs"]))
""",
        tpm.tcti,
        identity.ak_handle,
    )
    assert (done.stdout, done.stderr) == (f"[]\n{identity.ak_handle} 24\n", "")


def test_without_the_extra_the_remedy_is_to_install_it():
    done = python("""
import sys
sys.modules["tpm2_pytss"] = None
from attest.errors import Unavailable
from enclave.host.tpm import enrolment, quoting
for attempt in (lambda: enrolment.endorsement("swtpm"), lambda: quoting.TpmQuoter("swtpm", 0)):
    try:
        attempt()
    except Unavailable as problem:
        print(problem.remedy)
""")
    assert done.stdout.count("pip install 'enclave-runner[tpm]'") == 2, done.stderr


def test_doctor_reports_what_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "HARDWARE_DEVICE", str(tmp_path / "tpmrm0"))
    assert [check.ok for check in checks.checks()] == [True, True, True]
    monkeypatch.setenv("PATH", str(tmp_path))
    (failed,) = [check for check in checks.checks() if not check.ok]
    assert "apt-get install swtpm" in failed.remedy
