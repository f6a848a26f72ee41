"""Gets the TEE's quote."""

import _thread
import os

from attest.wire.encoding import unb64
from enclave.contract.messages import TeeQuote
from enclave.guest.failures import Failure, Outage
from enclave.guest.link import RunnerLink

DEVICE = "/dev/attestation"
_MAX_QUOTE_BYTES = 64 * 1024

# Gramine keeps one report-data buffer for the whole process.
_device_lock = _thread.allocate_lock()


def tee_quote(report_data: bytes, runner: RunnerLink) -> bytes:
    """The processor's quote if this is an SGX enclave, and otherwise the runner's evidence."""
    # Gramine makes this file inside an SGX enclave and nowhere else, so the host cannot hide it.
    if os.path.exists(f"{DEVICE}/attestation_type"):
        return _hardware_quote(report_data)
    return unb64(runner.ask(TeeQuote(report_data=report_data))["quote"])


def _hardware_quote(report_data: bytes) -> bytes:
    try:
        with open(f"{DEVICE}/attestation_type", "rb") as file:
            kind = file.read(64).decode(errors="replace").strip()
        if kind != "dcap":
            raise Failure(
                "no-quote",
                f"This enclave's attestation type is {kind!r}, not 'dcap'.",
                "Launch it with `enclave run`, from a bundle that `enclave build` made.",
            )
        with _device_lock:
            with open(f"{DEVICE}/user_report_data", "wb") as file:
                file.write(report_data)
            with open(f"{DEVICE}/quote", "rb") as file:
                return file.read(_MAX_QUOTE_BYTES)
    except OSError as error:
        # AESM may be busy, or its certificate service down for a moment.
        raise Outage(
            "no-quote",
            f"The platform gave no SGX quote: {error.strerror}.",
            "Run `enclave doctor` to check the AESM service and the quote provider.",
        ) from None
