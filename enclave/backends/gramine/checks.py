"""What an SGX host must have. `enclave doctor` shows it all, and a run stops for what is vital."""

import os
import re
from pathlib import Path

from attest.errors import Problem, Unavailable
from enclave.backends.gramine.installation import find_gramine
from enclave.base.checks import Check

__all__ = ["AESM_SOCKET", "DEVICE", "gramine_check", "require_sgx", "sgx_checks"]

# The paths that Gramine's loader opens.
DEVICE = "/dev/sgx_enclave"
AESM_SOCKET = "/var/run/aesmd/aesm.socket"

_PROVISIONING_DEVICE = "/dev/sgx_provision"
_PROVIDER = "libdcap_quoteprov.so.1"
_PROVIDER_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib")
_PROVIDER_SETTINGS = "/etc/sgx_default_qcnl.conf"
_THIS_MACHINE = Path("/")


def sgx_checks(root: Path = _THIS_MACHINE) -> list[Check]:
    return [*_vital(root), _provisioning(root), _quote_provider(root)]


def require_sgx(root: Path = _THIS_MACHINE) -> None:
    if missing := [check for check in _vital(root) if not check.ok]:
        raise Unavailable(
            f"This machine cannot run an SGX enclave: {'; '.join(c.detail for c in missing)}.",
            f"{missing[0].remedy} `enclave doctor` says more. To rehearse with no hardware "
            "protection, use --backend gramine-direct and a simulated broker.",
        )


def gramine_check() -> Check:
    try:
        gramine = find_gramine()
    except Problem as problem:
        return Check("Gramine", False, problem.cause, problem.remedy)
    return Check("Gramine", True, f"version {gramine.version}, build {gramine.build}")


def _vital(root: Path) -> list[Check]:
    return [_processor(root), _device(root), _aesm(root)]


def _processor(root: Path) -> Check:
    with open(root / "proc/cpuinfo") as file:
        flags = next((line for line in file if line.startswith("flags")), "").split()
    if "sgx" not in flags:
        remedy = "Use an SGX machine (docs/sgx.md), with SGX switched on in its firmware."
        return Check("SGX processor", False, "the CPU offers no SGX", remedy)
    if "sgx_lc" not in flags:
        remedy = "DCAP needs it. Use a Xeon E, or a Xeon Scalable of the third generation or later."
        return Check("SGX processor", False, "the CPU lacks flexible launch control", remedy)
    return Check("SGX processor", True, "SGX with flexible launch control")


def _device(root: Path) -> Check:
    path = _below(root, DEVICE)
    if not os.path.exists(path):
        remedy = f"Use Linux 5.11 or later. In a container, pass {DEVICE} in."
        return Check("SGX device", False, f"{DEVICE} is missing", remedy)
    if not os.access(path, os.R_OK | os.W_OK):
        remedy = "Run `sudo usermod -aG sgx $USER`, and log in again."
        return Check("SGX device", False, f"this user may not open {DEVICE}", remedy)
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        remedy = "Run `sudo mount -o remount,exec /dev`."
        return Check("SGX device", False, f"{DEVICE} is on a noexec mount", remedy)
    return Check("SGX device", True, DEVICE)


def _aesm(root: Path) -> Check:
    path = _below(root, AESM_SOCKET)
    if os.access(path, os.W_OK) and path.is_socket():
        return Check("AESM", True, f"its socket is at {AESM_SOCKET}")
    remedy = "Install sgx-aesm-service and its ECDSA and quote-ex plugins, and start aesmd."
    return Check("AESM", False, f"there is no usable AESM socket at {AESM_SOCKET}", remedy)


def _provisioning(root: Path) -> Check:
    """Not vital: AESM opens it, and may run outside this container."""
    if os.path.exists(_below(root, _PROVISIONING_DEVICE)):
        return Check("provisioning device", True, _PROVISIONING_DEVICE)
    detail = f"{_PROVISIONING_DEVICE} is missing"
    return Check("provisioning device", False, detail, "AESM needs it, wherever AESM runs.")


def _quote_provider(root: Path) -> Check:
    if not any(os.path.exists(root / folder / _PROVIDER) for folder in _PROVIDER_FOLDERS):
        remedy = "Install libsgx-dcap-default-qpl where AESM runs."
        return Check("quote provider", False, f"{_PROVIDER} is missing", remedy)
    try:
        settings = _below(root, _PROVIDER_SETTINGS).read_text(errors="replace")
    except OSError:
        settings = ""
    # Its JSON has comments, and its older form is NAME=VALUE.
    if url := re.search(r'^[\s,{]*"?pccs_url"?\s*[:=]\s*"?([^"\s]+)', settings, re.I | re.M):
        return Check("quote provider", True, f"takes this platform's certificate from {url[1]}")
    remedy = f"Set pccs_url in {_PROVIDER_SETTINGS} to your cloud's certificate service."
    return Check("quote provider", False, "it has no certificate service to ask", remedy)


def _below(root: Path, path: str) -> Path:
    return root / path.lstrip("/")
