"""A simulated TPM: swtpm, which is a real TPM 2.0, certified by a vendor that we make up."""
