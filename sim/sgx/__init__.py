"""A simulated SGX vendor and its platforms: real DCAP formats, under a root that is not Intel's."""
