"""The runner's handle on a development broker, which is a process of its own.

That keeps a web server's imports out of the runner, and lets them overlap the guest's start.
"""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from attest.errors import BadInput, Unavailable
from attest.net.proxy import URL_VARIABLE, Proxy
from attest.wire.kbs import MAX_SECRET_BYTES
from enclave.config import BundleConfig, Secret
from enclave.host import Enrolment

if TYPE_CHECKING:
    from enclave.run.instance import Instance
    from enclave.run.report import Result
    from enclave.run.request import Request
    from enclave.sealed.porter import Porter

_PACKAGES = str(Path(__file__).resolve().parents[2])
# -P and an explicit path: a folder named `enclave` where the user stands must not be imported.
_SERVER = "import sys; sys.path.append(sys.argv[1]); import enclave.dev.start as s; s.main()"


class DevelopmentOwner:
    def __init__(self, home: Path, connect_to: Sequence[str], proxy: Proxy | None = None) -> None:
        self._home = home
        self._connect_to = connect_to  # for its relay, as is the proxy
        self._variables = proxy.environment() if proxy else {URL_VARIABLE: ""}
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> Self:
        ours, theirs = socket.socketpair()
        with theirs, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.address: tuple[str, int] = listener.getsockname()
            words = [_PACKAGES, str(self._home), str(listener.fileno()), *self._connect_to]
            # It exits when its stdin closes, so it outlives no runner, however that ends.
            self._process = subprocess.Popen(  # noqa: ASYNC220 (asyncio's adds a thread)
                [sys.executable, "-P", "-c", _SERVER, *words],
                env={**os.environ, **self._variables},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()
        self._process.kill()  # its store is in memory
        self._process.wait()

    async def prepare(self, config: BundleConfig) -> None:
        """Wait for this host's enrolment, which only the very first run has to."""
        record = Enrolment(self._home, config.broker).load()
        if record is None or (config.tpm and record.ak_handle is None):
            await self.ask("prepare", broker=config.broker.fingerprint, tpm=config.tpm)

    @asynccontextmanager
    async def job(
        self, measurement: str, config: BundleConfig, given: Mapping[str, bytes | str], **terms: Any
    ) -> AsyncIterator[str]:
        """Yield a new job's id. Its secrets are held, apart from other runs', during the block."""
        opened = await self.ask(
            "open-job",
            broker=config.broker.fingerprint,
            agent=config.agent.name,
            measurement=measurement,
            secrets=_values(config, given),
            **terms,
        )
        try:
            yield opened["job"]
        finally:
            with suppress(Unavailable):
                await self.ask("close-job", job=opened["job"])

    async def serve_sealed(
        self, instance: "Instance", porter: "Porter", request: "Request"
    ) -> "Result":
        """Order the run as its owner would, and keep its receipt for `enclave unseal --dev`."""
        from enclave.dev.sealing import keep_receipt, sealed_terms

        config = instance.config
        async with (
            sealed_terms(self._home, config, porter, request.inputs) as terms,
            self.job(instance.measurement, config, request.secrets, **terms) as job,
        ):
            result = await instance.serve(msgspec.structs.replace(request, receipt=True), job)
        if result.receipt and porter.outputs:
            keep_receipt(self._home, job, result.receipt)
        return result

    async def ask(self, kind: str, **fields: object) -> dict[str, Any]:
        # Shielded: a cancelled run must not leave its reply for the next one to read.
        line = await asyncio.shield(self._exchange(msgspec.json.encode({"kind": kind, **fields})))
        if not line:
            raise Unavailable(
                "The development broker stopped.",
                f"Delete {self._home / 'dev'} to start it afresh, and build again.",
            )
        reply: dict[str, Any] = msgspec.json.decode(line)
        if "error" in reply:
            raise Unavailable(reply["error"], reply["remedy"])
        return reply

    async def _exchange(self, request: bytes) -> bytes:
        async with self._turn:
            try:
                self._writer.write(request + b"\n")
                return await self._reader.readline()
            except ConnectionError:
                return b""


def _values(config: BundleConfig, given: Mapping[str, bytes | str]) -> dict[str, bytes]:
    names = [secret.name for secret in config.secrets]
    if unknown := sorted(given.keys() - names):
        raise BadInput(
            f"The manifest declares no secret named {', '.join(unknown)}.",
            f"It declares: {', '.join(names) or 'none'}.",
        )
    return {secret.name: _value(secret, given.get(secret.name)) for secret in config.secrets}


def _value(secret: Secret, given: bytes | str | None) -> bytes:
    if given is None and secret.env:
        given = os.environ.get(secret.env)
    value = os.fsencode(given or b"")
    if secret.env:  # what an editor or `echo` adds to a key
        value = value.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\n").removesuffix(b"\r")
    if not value:
        variable = f", or set {secret.env}" if secret.env else ""
        raise BadInput(
            f"The secret {secret.name!r} has no value.",
            f"Give it with --secret {secret.name}=FILE{variable}.",
        )
    if len(value) > MAX_SECRET_BYTES:
        raise BadInput(
            f"The secret {secret.name!r} is larger than {MAX_SECRET_BYTES:,} bytes.",
            "Release a key, and pass the data encrypted under it.",
        )
    return value
