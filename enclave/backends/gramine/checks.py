"""What an SGX host must have. `enclave doctor` shows every check; a run needs three of them."""

import os
import re
from pathlib import Path

from attest.errors import Unavailable
from enclave.base.checks import Check

# The paths that Gramine's loader opens.
DEVICE = "/dev/sgx_enclave"
AESM_SOCKET = "/var/run/aesmd/aesm.socket"

_PROVISIONING_DEVICE = "/dev/sgx_provision"
_PROVIDER = "libdcap_quoteprov.so.1"
_PROVIDER_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib")
_PROVIDER_SETTINGS = "/etc/sgx_default_qcnl.conf"
_ROOT = ""  # before every path


def sgx_checks() -> list[Check]:
    """Check the processor, the devices and the services that give quotes."""
    return [_processor(), _device(), _aesm(), _provisioning(), _quote_provider()]


def require_sgx() -> None:
    """Raise Unavailable if this machine lacks something without which no enclave can run."""
    if missing := [check for check in (_processor(), _device(), _aesm()) if not check.ok]:
        raise Unavailable(
            f"This machine cannot run an SGX enclave: {'; '.join(c.detail for c in missing)}.",
            f"{missing[0].remedy} `enclave doctor` says more. To rehearse with no hardware "
            "protection, use --backend gramine-direct and a simulated broker.",
        )


def _processor() -> Check:
    with open(f"{_ROOT}/proc/cpuinfo") as file:
        flags = next((line for line in file if line.startswith("flags")), "").split()
    if "sgx" not in flags:
        remedy = "Use an SGX machine (docs/how-to/run-on-sgx.md), with SGX on in its firmware."
        return Check("SGX processor", False, "the CPU offers no SGX", remedy)
    if "sgx_lc" not in flags:
        remedy = "DCAP needs it. Use a Xeon E, or a Xeon Scalable of the third generation or later."
        return Check("SGX processor", False, "the CPU lacks flexible launch control", remedy)
    return Check("SGX processor", True, "SGX with flexible launch control")


def _device() -> Check:
    path = f"{_ROOT}{DEVICE}"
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


def _aesm() -> Check:
    path = Path(f"{_ROOT}{AESM_SOCKET}")
    if os.access(path, os.W_OK) and path.is_socket():
        return Check("AESM", True, f"its socket is at {AESM_SOCKET}")
    remedy = "Install sgx-aesm-service and its ECDSA and quote-ex plugins, and start aesmd."
    return Check("AESM", False, f"there is no usable AESM socket at {AESM_SOCKET}", remedy)


def _provisioning() -> Check:
    """A run does not require it: AESM opens it, and may run outside this container."""
    if os.path.exists(f"{_ROOT}{_PROVISIONING_DEVICE}"):
        return Check("provisioning device", True, _PROVISIONING_DEVICE)
    detail = f"{_PROVISIONING_DEVICE} is missing"
    return Check("provisioning device", False, detail, "AESM needs it, wherever AESM runs.")


def _quote_provider() -> Check:
    if not any(os.path.exists(f"{_ROOT}/{folder}/{_PROVIDER}") for folder in _PROVIDER_FOLDERS):
        remedy = "Install libsgx-dcap-default-qpl where AESM runs."
        return Check("quote provider", False, f"{_PROVIDER} is missing", remedy)
    try:
        settings = Path(f"{_ROOT}{_PROVIDER_SETTINGS}").read_text(errors="replace")
    except OSError:
        settings = ""
    # Its JSON has comments, and its older form is NAME=VALUE.
    if url := re.search(r'^[\s,{]*"?pccs_url"?\s*[:=]\s*"?([^"\s]+)', settings, re.I | re.M):
        return Check("quote provider", True, f"takes this platform's certificate from {url[1]}")
    remedy = f"Set pccs_url in {_PROVIDER_SETTINGS} to your cloud's certificate service."
    return Check("quote provider", False, "it has no certificate service to ask", remedy)
