"""One launched enclave: its jail, gateway and supervisor. It serves a single order."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from attest.base.files import read_limited
from enclave.backends import Launch
from enclave.bundle.index import MAX_CONFIG_BYTES
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.control.live import LiveRun
from enclave.events import hook
from enclave.events.recorder import Recorder
from enclave.events.report import EXIT_CODES, WAITING, Ending, Report, Result, exit_code
from enclave.jail.spec import Exit
from enclave.run.addresses import patience_for
from enclave.run.boot import CONTROL, REPORTS, Booting, Site
from enclave.run.control import ControlEndpoint
from enclave.run.lifecycle import State
from enclave.run.request import Request
from enclave.run.supervisor import Supervisor
from enclave.services.gateway import NetworkEvent
from enclave.services.gateway.server import Gateway
from enclave.services.limits.enforcer import Keeper


class Instance:
    def __init__(
        self, config: BundleConfig, launch: Launch, site: Site, guest: Booting, run_id: str = ""
    ) -> None:
        self.id = run_id or os.urandom(6).hex()
        self.config = config
        self.measurement = launch.measurement
        self.recorder = Recorder(self.id, config)
        self.supervisor = Supervisor(
            config, launch, site.host, site.brokers, site.proxy, guest.began, self.recorder.masker
        )
        self._launch = launch
        self._site = site
        self._jail, self._console = guest.jail, guest.console
        self._network, self._grace = guest.network, guest.grace
        self._broker_trouble = ""
        self._patience = patience_for(host for host, _ in site.brokers)
        self.porter = site.porter

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """The guest attests and runs the agent only once it has an order."""
        site, launch, network = self._site, self._launch, self._network
        async with AsyncExitStack() as stack:
            gateway = Gateway(
                network,
                {listener: self._jail.sockets[listener] for listener in network.listeners},
                connect_to=site.connect_to,
                brokers=site.brokers,
                relayed=self.config.relayed_hosts,
                relays=site.relays,
                broker_ca=self.config.broker.ca,
                proxy=site.proxy,
                on_event=self._note,
            )
            self._gateway = await stack.enter_async_context(gateway)
            line, record = self._jail.sockets[REPORTS], self.recorder.record
            reports = hook.GuestReports(line, self.config, network, gateway.host_at, record)
            self._reports = stack.enter_context(reports)
            self.live = LiveRun(
                self.id, self.config, launch, self.supervisor, self._jail, gateway, self.recorder
            )
            self._keeper = Keeper(self._jail, gateway, self._console, self.live.halt)
            stack.callback(self._keeper.close)
            await stack.enter_async_context(
                ControlEndpoint(self._jail.sockets[CONTROL], self.supervisor.answer)
            )
            if porter := site.porter:
                await stack.enter_async_context(porter.serving(self._jail.sockets[porter.listener]))
            if rooms := site.rooms:
                started = self.supervisor.started
                await stack.enter_async_context(rooms.serving(self._jail, started, self.recorder))
            yield

    @property
    def has_ended(self) -> bool:
        return self._jail.has_ended

    async def booted(self) -> None:
        """Wait until the guest asks for its order, or dies."""
        waits = [
            asyncio.create_task(self.supervisor.booted.wait()),
            asyncio.create_task(self._jail.wait()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def serve(self, request: Request, job: str | None) -> Result:
        launch = self._launch
        facts = {"measurement": launch.measurement, "backend": launch.backend}
        with self.recorder.recording(request.audit, launch.simulated, **facts):
            return await self._serve(request, job)

    async def _serve(self, request: Request, job: str | None) -> Result:
        console, supervisor = self._console, self.supervisor
        await self._keeper.prepare()
        self.recorder.limits = self._keeper.limits
        if request.on_launch:
            request.on_launch(self.live)
        console.stdout.send_to(request.stdout)
        console.stderr.send_to(request.stderr)
        console.stdin.feed(request.stdin if self.config.agent.host_stdin else b"")
        self._prepare_closing(request, job)
        order = {
            "args": list(request.args),
            "job": job,
            "backend": self._launch.backend,
            "needs_closing": request.needs_closing,
            "patience": self._patience,
        }
        supervisor.submit(order, request.on_step or (lambda _: None))
        self._jail.start_clock()

        watches = (supervisor.watch_lease(), self._kill_when_ended(), self._stop_when(request.stop))
        async with _alongside(*watches, self._keeper.watch()):
            ended = await self._jail.wait()
        finished_at = time.monotonic()
        await console.stdout.drained()
        await console.stderr.drained()
        if console.log:
            await console.log.drained()
        await self._keeper.conclude(ended)
        if supervisor.started.is_set():
            supervisor.record("ran", finished_at - supervisor.started_at)
        self._reports.drain()
        if request.receipt:
            await supervisor.fetch_receipt()
        ending = self._ending(ended, request)
        self.live.record_end(ending, self._keeper.limits_met(ended))
        report = self._report(ended, request, job).with_loss(console.fault())
        if self._gateway.undelivered:
            reason = "What the agent sent last was not delivered: the peer stopped reading."
            report = report.with_loss(Ending("incomplete", "undelivered", reason))
        report = await self.recorder.finish(report, report.observer)
        if report.audit_trouble:
            reason = f"The audit stream is incomplete: {report.audit_trouble}."
            report = report.with_loss(Ending("incomplete", "audit-lost", reason))
        return Result(
            report,
            bytes(console.stdout.captured),
            bytes(console.stderr.captured),
            console.stdout.truncated or console.stderr.truncated,
            supervisor.closure.receipt,
        )

    def _prepare_closing(self, request: Request, job: str | None) -> None:
        if self.porter:
            self.porter.job = job
        if job == request.job_id:
            if request.needs_closing:
                self.supervisor.closure.keep = partial(self._keep_statement, request)
        elif job and self.porter:
            # The development broker made this job. It forgets its runs, so none can close late.
            from enclave.services.sealed.last_run import note_last_run

            for folder in self.porter.outputs.values():
                note_last_run(self._site.home, folder, job)

    def _keep_statement(self, request: Request, statement: str) -> list[Path]:
        from enclave.events.kept_statement import KeptStatement, reported

        manifest = Path(f"{self._site.bundle}{layout.CONFIG}")
        kept = KeptStatement(
            lease=self.supervisor.lease.id or "",
            job=request.job_id,
            statement=statement,
            manifest=read_limited(manifest, MAX_CONFIG_BYTES, "the manifest").decode(),
            reported=reported(self._launch.backend, request.args),
        )
        return kept.save(self.porter.outputs.values() if self.porter else (), self._site.home)

    async def _kill_when_ended(self) -> None:
        self.live.halt(await asyncio.shield(self.supervisor.ending))

    async def _stop_when(self, stop: asyncio.Event) -> None:
        await stop.wait()
        self._jail.terminate()
        await asyncio.sleep(self._grace)
        self.supervisor.end(Ending("killed", "killed", "The agent ignored SIGTERM."))

    def _note(self, event: NetworkEvent) -> None:
        if event.kind == "broker":
            is_first = not self._broker_trouble and self.supervisor.state is State.ATTESTING
            if is_first and self._patience:
                self.supervisor.record(WAITING, 0.0)
            self._broker_trouble = event.reason
        self.recorder.network(event)

    def _report(self, ended: Exit, request: Request, job: str | None) -> Report:
        supervisor, launch = self.supervisor, self._launch
        ending, log = self._ending(ended, request), self._console.log
        released = any(step.name == "secret released" for step in supervisor.steps)
        delivered = self.config.secrets if released else ()
        return Report(
            outcome=ending.outcome,
            exit_code=exit_code(ending.outcome, ended.code),
            code=ending.code,
            reason=ending.reason,
            remedy=supervisor.closure.late_remedy or ending.remedy,
            observer=ending.observer,
            id=self.id,
            agent=self.config.agent.name,
            measurement=launch.measurement,
            backend=launch.backend,
            simulated=launch.simulated,
            protection=launch.protection,
            lease=supervisor.lease.id,
            job=job,
            sealed_outputs=dict(self.porter.written) if self.porter else {},
            closed=bool(supervisor.closure.countersignature),
            closing_trouble=supervisor.closure.trouble,
            kept_statement=next(map(str, supervisor.closure.kept), None),
            secrets_released=tuple(secret.name for secret in delivered if not secret.relay),
            secrets_relayed=tuple(secret.name for secret in delivered if secret.relay),
            steps=tuple(supervisor.steps),
            limit=ending.limit,
            limits=self._keeper.limits,
            enforcement=self._keeper.enforcement,
            usage=self._keeper.usage(ended),
            withdrawn=tuple(self.live.withdrawn),
            gramine_log=log.captured.decode(errors="replace") if log else "",
        )

    def _ending(self, ended: Exit, request: Request) -> Ending:
        if self.supervisor.ending.done():
            ending = self.supervisor.ending.result()
            if ending.observer == "guest":  # the agent's word must not hide a limit
                ending = next(iter(self._keeper.endings.values()), ending)
            if ending.code == "broker-unreachable" and self._broker_trouble:
                return msgspec.structs.replace(ending, reason=self._broker_trouble)
            return ending
        fault = self.supervisor.closure.fault(
            needs_closing=request.needs_closing, needs_receipt=request.receipt
        )
        if request.stop.is_set():
            if fault and self.supervisor.started.is_set():
                return fault
            return Ending("interrupted", "interrupted", "The run was asked to stop.")
        if ended.signalled and ended.code == EXIT_CODES["killed"]:
            return Ending("killed", "killed", "The agent was killed by SIGKILL.")
        if not self.supervisor.started.is_set():
            return Ending(
                "not-started",
                "guest-failed",
                f"The enclave ended with code {ended.code} before the agent started.",
                "See its stderr, and run `enclave doctor`.",
            )
        return fault or Ending("exited", "", "")


@asynccontextmanager
async def _alongside(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` for the length of the block. If any of it fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()
