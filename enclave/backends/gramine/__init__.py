"""Gramine: the manifest, MRENCLAVE and SIGSTRUCT of a bundle, and what a host needs to run it."""
