"""What `enclave doctor` reports about TPMs."""

import os
import tempfile
from pathlib import Path

from attest.errors import Problem
from enclave.base.checks import Check
from enclave.host.tpm import HARDWARE_DEVICE
from enclave.host.tpm.binding import device_problem, load_binding
from enclave.host.tpm.quoting import FIRMWARE_LOG
from sim.tpm.software import SoftwareTpm, find_swtpm


def checks() -> list[Check]:
    """Try the library, the software TPM and the chip."""
    probes = {"TPM library": _library, "software TPM": _software, "hardware TPM": _hardware}
    found = []
    for name, probe in probes.items():
        try:
            found.append(Check(name, True, probe()))
        except Problem as problem:
            found.append(Check(name, False, problem.cause, problem.remedy))
    return found


def _library() -> str:
    load_binding()
    return "tpm2-pytss loads"


def _software() -> str:
    with tempfile.TemporaryDirectory() as folder, SoftwareTpm(Path(folder), persist=True):
        return f"{find_swtpm()} starts and answers"


def _hardware() -> str:
    if not os.path.exists(HARDWARE_DEVICE):
        return f"none at {HARDWARE_DEVICE}; --dev and simulated brokers do not need one"
    if problem := device_problem(HARDWARE_DEVICE):
        raise problem
    if os.access(FIRMWARE_LOG, os.R_OK):
        return f"{HARDWARE_DEVICE}, with its event log"
    return f"{HARDWARE_DEVICE}; {FIRMWARE_LOG} is unreadable, so Secure Boot cannot be proved"
