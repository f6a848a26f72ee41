"""A run that is under way, as its operator sees it."""

import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from attest.base.net.hosts import authority, canonical_host
from attest.errors import BadInput
from enclave.config import NetworkRule
from enclave.control.channel import RunInfo
from enclave.events.report import BY_OPERATOR
from enclave.services import Run
from enclave.services.gateway.service import GatewayService


class LiveRun:
    """From `Runner.runs()`, or a run's `on_launch`. It belongs to the event loop's thread."""

    def __init__(self, run: Run) -> None:
        self.id, self.jail, self.bundle, self.halt = run.id, run.jail, run.plan.bundle, run.halt
        self._launch, self._progress = run.plan.launch, run.progress
        self.started = run.progress.started
        # Rolls a bundle out in its place, within so many seconds. Only a service's run has it.
        self.replace: Callable[[Path, float], Awaitable[LiveRun]] | None = None
        self._network = run.service(GatewayService)

    def describe(self) -> RunInfo:
        """Its row in `enclave ps`."""
        config, gateway = self.bundle.config, self._network.gateway
        return RunInfo(
            id=self.id,
            agent=config.agent.name,
            state="ended" if self.jail.has_ended else self._progress.state.value,
            backend=self._launch.backend,
            measurement=self._launch.measurement,
            runner_pid=os.getpid(),
            pid=self.jail.pid,
            seconds=round(time.monotonic() - self._progress.began, 3),
            network=[_spelt(r) for r in config.network if r not in self._network.withdrawn],
            open_connections=gateway.open_connections,
            egress=gateway.usage.bytes_sent,
        )

    async def kill(self) -> None:
        """Return once every process of the run is gone. Its outcome is "killed"."""
        if self.is_active:
            self.halt(BY_OPERATOR)
        await self.jail.wait()

    @property
    def is_active(self) -> bool:
        """Whether it has a process, or the gateway is still delivering what it sent."""
        return not self.jail.has_ended or self._network.gateway.is_draining

    def withdraw(self, rule: str) -> int:
        """Withdraw the rule HOST:PORT, or all rules for HOST. Return how many connections closed.

        There is no way back, nor any way to add a rule: that takes a new bundle.
        """
        host, port = _parse(rule)
        rules = self.bundle.config.network
        named = [each for each in rules if each.host == host and port in (None, each.port)]
        if not named:
            raise BadInput(
                f"Run {self.id} has no rule for {rule}.",
                f"Its rules are: {', '.join(map(_spelt, rules)) or 'none'}.",
            )
        return sum(self._network.withdraw(r) for r in named if r not in self._network.withdrawn)


def _spelt(rule: NetworkRule) -> str:
    return authority(rule.host, rule.port)


def _parse(rule: str) -> tuple[str, int | None]:
    host, _, digits = rule.strip().rpartition(":")
    has_port = digits.isdecimal() and len(digits) <= 5 and (":" not in host or host.endswith("]"))
    if not (host and has_port):
        host, digits = rule.strip(), ""
    name = canonical_host(host.removeprefix("*."))
    return f"*.{name}" if host.startswith("*.") else name, int(digits) if digits else None
