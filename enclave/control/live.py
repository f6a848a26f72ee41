"""A run that is under way, as its operator sees it."""

import os
import time
from collections.abc import Iterable

from attest.base.net.hosts import authority, canonical_host
from attest.errors import BadInput
from enclave.backends import Launch
from enclave.config import BundleConfig, NetworkRule
from enclave.control.channel import RunInfo
from enclave.control.starting import BY_OPERATOR
from enclave.events.recorder import Recorder
from enclave.events.report import Ending
from enclave.jail.running import Jail
from enclave.run.supervisor import Supervisor
from enclave.services.gateway.server import Gateway

__all__ = ["LiveRun"]


class LiveRun:
    """From `Runner.runs()`, or a run's `on_launch`. It belongs to the event loop's thread."""

    def __init__(
        self,
        run_id: str,
        config: BundleConfig,
        launch: Launch,
        supervisor: Supervisor,
        jail: Jail,
        gateway: Gateway,
        recorder: Recorder,
    ) -> None:
        self.id = run_id
        self.jail = jail
        self.withdrawn: list[str] = []
        self._config, self._launch = config, launch
        self._supervisor, self._gateway, self._recorder = supervisor, gateway, recorder
        self._began = time.monotonic()

    def describe(self) -> RunInfo:
        rules = [_spelt(rule) for rule in self._config.network]
        return RunInfo(
            id=self.id,
            agent=self._config.agent.name,
            state="ended" if self.jail.has_ended else self._supervisor.state.value,
            backend=self._launch.backend,
            measurement=self._launch.measurement,
            runner_pid=os.getpid(),
            pid=self.jail.pid,
            seconds=round(time.monotonic() - self._began, 3),
            network=[rule for rule in rules if rule not in self.withdrawn],
            open_connections=self._gateway.open_connections,
            egress=self._gateway.usage.bytes_sent,
        )

    async def kill(self) -> None:
        """Return once every process of the run is gone. Its outcome is "killed"."""
        if self.is_active:
            self.halt(BY_OPERATOR)
        await self.jail.wait()

    @property
    def is_active(self) -> bool:
        """Whether it has a process, or the gateway is still delivering what it sent."""
        return not self.jail.has_ended or self._gateway.is_draining

    def withdraw(self, rule: str) -> int:
        """Withdraw the rule HOST:PORT, or all rules for HOST. Return how many connections closed.

        There is no way back, nor any way to add a rule: that takes a new bundle.
        """
        host, port = _parse(rule)
        rules = self._config.network
        named = [each for each in rules if each.host == host and port in (None, each.port)]
        if not named:
            raise BadInput(
                f"Run {self.id} has no rule for {rule}.",
                f"Its rules are: {', '.join(map(_spelt, rules)) or 'none'}.",
            )
        total = 0
        for each in named:
            if _spelt(each) not in self.withdrawn:
                self.withdrawn.append(_spelt(each))
                closed = self._gateway.withdraw(each)
                reason = f"the operator withdrew the rule; connections closed: {closed}"
                self._recorder.withdrawn(each.host, each.port, reason)
                total += closed
        return total

    def halt(self, ending: Ending) -> None:
        """End the run now. What it has sent, and the gateway has yet to pass on, is dropped."""
        self._supervisor.end(ending)
        self.jail.kill()
        self._gateway.cut()

    def record_end(self, ending: Ending, limits_met: Iterable[tuple[str, str]]) -> None:
        for name, reason in limits_met:
            self._recorder.limit(name, reason)
        if ending.outcome == "drift":
            self._recorder.drift(ending.code, ending.reason)


def _spelt(rule: NetworkRule) -> str:
    return authority(rule.host, rule.port)


def _parse(rule: str) -> tuple[str, int | None]:
    host, _, digits = rule.strip().rpartition(":")
    has_port = digits.isdecimal() and len(digits) <= 5 and (":" not in host or host.endswith("]"))
    if not (host and has_port):
        host, digits = rule.strip(), ""
    name = canonical_host(host.removeprefix("*."))
    return f"*.{name}" if host.startswith("*.") else name, int(digits) if digits else None
