"""Imports the development broker as fast as it can, because every `run --dev` waits for that."""

import gc
import os


def main() -> None:
    """The entry point of the broker's process."""
    gc.disable()  # imports make next to no garbage
    # On import, aiohttp parses every public root twice, for client contexts that we never use.
    roots = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    from enclave.dev import server

    if roots is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = roots
    gc.freeze()
    gc.enable()
    server.main()
