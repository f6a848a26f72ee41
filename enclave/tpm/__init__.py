"""The host's side of TPM attestation, through tpm2-pytss: enrolment and quotes."""

HARDWARE_DEVICE = "/dev/tpmrm0"  # the kernel's resource manager, which lets programs share a TPM
HARDWARE_TCTI = f"device:{HARDWARE_DEVICE}"
