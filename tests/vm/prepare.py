"""Fills the caches from which the tests make images, since no test may use the network."""

import os

from enclave.builder.vm.cache import cached_inputs, cached_system
from tests.support import REPOSITORY

CACHE = REPOSITORY / ".cache/builds"
AUDITORS_CACHE = REPOSITORY / ".cache/vm-auditor"  # the same inputs, unpacked a second time

if __name__ == "__main__":
    os.environ["ENCLAVE_CACHE"] = str(CACHE)
    inputs = cached_inputs(print)
    cached_system(inputs, print)
    os.environ.update(ENCLAVE_CACHE=str(AUDITORS_CACHE), TZ="Asia/Tokyo", LC_ALL="C")
    os.umask(0o077)
    cached_system(inputs, print)
