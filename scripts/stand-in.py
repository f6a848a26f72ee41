"""`enclave run` with no account: api.openai.com is a local stand-in, with a key made for this run.

    python scripts/stand-in.py MANIFEST --dev [OPTIONS] [-- ARGS]

The manifest is not changed. The key, the route and the trust in the stand-in are all the owner's
side of the relay, so the bundle is the one that would run against OpenAI.
"""

import asyncio
import os
import secrets
import ssl
import sys
import tempfile
from pathlib import Path

from sim.model_api import ModelApi


async def _main(words: list[str]) -> int:
    key, system_roots = f"sk-{secrets.token_hex(16)}", ssl.get_default_verify_paths().cafile
    async with ModelApi(key) as api:
        with tempfile.NamedTemporaryFile(suffix=".pem") as roots:
            # The build still needs the system's roots, to download packages.
            roots.write(api.ca_pem.encode())
            roots.write(Path(system_roots).read_bytes() if system_roots else b"")
            roots.flush()
            run = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "enclave", "run"),
                *(f"--connect-to=api.openai.com:443:127.0.0.1:{api.port}", *words),
                env=os.environ | {"OPENAI_API_KEY": key, "SSL_CERT_FILE": roots.name},
            )
            try:
                return await run.wait()
            except asyncio.CancelledError:  # Ctrl-C reaches the run too, which ends in order
                return await run.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(_main(sys.argv[1:])))
