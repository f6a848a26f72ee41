"""The runner's handle on a development broker, which is a process of its own.

That keeps a web server's imports out of the runner, and lets them overlap the guest's start.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from attest.base.net.proxy import Proxy
from attest.base.secret_text import secret_from_saved
from attest.errors import BadInput, Unavailable
from enclave.config import BundleConfig, Secret
from enclave.control.tasks import Tasks
from enclave.dev.connection import Connection, Reply
from enclave.dev.process import BrokerProcess, take_or_start
from enclave.events.report import Result
from enclave.host.identity import Enrolment
from enclave.services import Run

_BROKERS_VERDICTS = ("refused", "lease-lost")


class DevelopmentOwner:
    """If the broker's process dies, another takes over its address, but none of its leases."""

    def __init__(self, home: Path, connect_to: Sequence[str], proxy: Proxy | None = None) -> None:
        self._home = home
        self._settings: dict[str, object] = {  # the last two are for its relay
            "home": os.fsencode(home),
            "connect_to": list(connect_to),
            "proxy": proxy.as_typed() if proxy else ("", ""),
        }
        self._restarting = asyncio.Lock()
        self._restarts = Tasks()
        self._jobs: dict[str, Connection] = {}  # where each is open, by its ticket

    async def __aenter__(self) -> Self:
        process = take_or_start()
        self._listener = process.listener
        self.address: tuple[str, int] = self._listener.getsockname()
        self._connection = await Connection(process, self._lost).open(self._settings)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connection.close()
        self._listener.close()
        await self._restarts.cancel()

    async def prepare(self, config: BundleConfig) -> None:
        """Wait for this host's enrolment, which only the very first run has to."""
        record = Enrolment(self._home, config.broker).load()
        if record is None or (config.tpm and record.ak_handle is None):
            fields = {"broker": config.broker.fingerprint, "tpm": config.tpm}
            await self._ask(lambda connection: connection.send("prepare", **fields))

    async def order(
        self,
        run: Run,
        secrets: Mapping[str, bytes | str],
        inputs: Mapping[str, Path],
        serve: Callable[[str, bool], Awaitable[Result]],
    ) -> Result:
        """Make a job, as an owner would, and call `serve(job, needs_receipt)`."""
        if not run.plan.bundle.config.sealed:
            return await self._with_job(run, secrets, lambda job: serve(job, False))
        from enclave.dev.sealing import SealedJob

        sealed = SealedJob(run, serve)
        async with sealed.terms(inputs) as terms:
            return await self._with_job(run, secrets, sealed.serve, **terms)

    async def _with_job(
        self,
        run: Run,
        secrets: Mapping[str, bytes | str],
        serve: Callable[[str], Awaitable[Result]],
        **terms: Any,
    ) -> Result:
        """The broker holds the job's secrets apart from other runs' until `serve` returns."""
        config = run.plan.bundle.config
        # The job is closed by a ticket of ours, since a cancelled run never learns its id.
        ticket = os.urandom(8).hex()
        fields = {
            "ticket": ticket,
            "broker": config.broker.fingerprint,
            "agent": config.agent.name,
            "measurement": run.plan.launch.measurement,
            "secrets": _values(config, secrets),
            **terms,
        }

        def open_job(connection: Connection) -> asyncio.Future[Reply]:
            self._jobs[ticket] = connection
            return connection.send("open-job", **fields)

        try:
            result = await serve((await self._ask(open_job))["job"])
        finally:
            if connection := self._jobs.pop(ticket, None):
                connection.send("close-job", ticket=ticket)
        if connection and not connection.is_open and result.report.outcome in _BROKERS_VERDICTS:
            remedy = "The development broker died during this run, and forgot it. Run it again."
            return result.amended(remedy=remedy)
        return result

    async def _ask(self, send: Callable[[Connection], Awaitable[Reply]]) -> dict[str, Any]:
        reply = await send(await self._connected())
        if reply is None:  # it may have died just before, unnoticed
            reply = await send(await self._connected())
        if reply is None:
            raise Unavailable(
                "The development broker stopped, and so did the one that was started in its place.",
                f"Delete {self._home / 'dev'} to start it afresh, and build again.",
            )
        if "error" in reply:
            raise Unavailable(reply["error"], reply["remedy"])
        return reply

    async def _connected(self) -> Connection:
        async with self._restarting:
            if not self._connection.is_open:
                process = BrokerProcess(self._listener)
                self._connection = await Connection(process, self._lost).open(self._settings)
            return self._connection

    def _lost(self) -> None:
        """Restart the broker at once, so that live runs soon learn that their leases are gone."""

        async def restart() -> None:
            with suppress(OSError):  # the next run tries again, and says why it cannot
                await self._connected()

        if self._connection in self._jobs.values():
            self._restarts.start(restart())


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
