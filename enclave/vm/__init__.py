"""The runner inside a confidential VM. The image starts it as `python -m enclave.vm`."""
