"""The host's side of TPM attestation, through tpm2-pytss: enrolment and quotes."""

HARDWARE_DEVICE = "/dev/tpmrm0"  # the kernel's resource manager, which lets programs share a TPM
HARDWARE_TCTI = f"device:{HARDWARE_DEVICE}"


def as_tcti(typed: str) -> str:
    """A TCTI string, from one or from a device's path, which the loader takes for a library's."""
    return f"device:{typed}" if typed.startswith("/") and ".so" not in typed else typed
