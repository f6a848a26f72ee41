"""Sealed folders outside the enclave: the owner's commands, and the porter on the host."""
