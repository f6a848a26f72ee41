"""The runner's handle on a development broker, which is a process of its own.

That keeps a web server's imports out of the runner, and lets them overlap the guest's start.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from attest.errors import BadInput, Unavailable
from attest.net.proxy import Proxy
from attest.secret_text import secret_from_saved
from enclave.config import BundleConfig, Secret
from enclave.dev.process import take_or_start
from enclave.host import Enrolment

if TYPE_CHECKING:
    from enclave.run.instance import Instance
    from enclave.run.report import Result
    from enclave.run.request import Request
    from enclave.sealed.porter import Porter


class DevelopmentOwner:
    def __init__(self, home: Path, connect_to: Sequence[str], proxy: Proxy | None = None) -> None:
        self._home = home
        self._settings = {  # the last two are for its relay
            "home": os.fsencode(home),
            "connect_to": list(connect_to),
            "proxy": proxy.as_typed() if proxy else ("", ""),
        }
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._process = take_or_start()
        self.address = self._process.address
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._process.channel)
        self._writer.write(msgspec.json.encode(self._settings) + b"\n")
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()
        self._process.kill()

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
    return {secret.name: secret_value(secret, given.get(secret.name)) for secret in config.secrets}


def secret_value(secret: Secret, given: bytes | str | None) -> bytes:
    """What was given or, failing that, the caller's own variable."""
    if given is None and secret.env:
        given = os.environ.get(secret.env)
    if not given:
        variable = f", or set {secret.env}" if secret.env else ""
        raise BadInput(
            f"The secret {secret.name!r} has no value.",
            f"Give it with --secret {secret.name}=FILE{variable}.",
        )
    value = secret_from_saved(os.fsencode(given), f"The secret {secret.name!r}")
    if secret.env and b"\0" in value:
        raise BadInput(
            f"The secret {secret.name!r} holds a NUL byte, which no variable can.",
            "Check the file. Deliver a binary secret with `file` in place of `env`.",
        )
    return value
