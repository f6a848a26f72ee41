"""A jail in a VM, as the host's services, `enclave ps` and `enclave kill` see it."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from enclave.jail.spec import Listen
from enclave.run.vm.machine import Machine

# For the VM to kill the agent, send back its folders and report. `enclave kill` waits 10 s.
KILL_SECONDS = 8.0


class RemoteJail:
    """It has ended once the VM has given its report, or is gone."""

    def __init__(self, machine: Machine, sockets: dict[Listen, socket.socket]) -> None:
        self.machine, self.sockets = machine, sockets
        self.pid = machine.qemu.pid if machine.qemu else None
        self.ask_to_kill: Callable[[], None] | None = None  # once the VM has its order
        self._ended = asyncio.Event()
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def wait(self) -> None:
        await self._ended.wait()

    def kill(self) -> None:
        """Ask first, so that what the agent wrote is kept. A VM that dawdles is switched off."""
        if self.ask_to_kill is None:
            self.switch_off()
        elif not (self._deadline or self.has_ended):
            self.ask_to_kill()
            self._deadline = asyncio.get_running_loop().call_later(KILL_SECONDS, self.switch_off)

    def switch_off(self) -> None:
        """A rented VM powers off when it loses its carrier."""
        with suppress(OSError):
            self.machine.carrier.shutdown(socket.SHUT_RDWR)
        if self.machine.qemu:
            self.machine.qemu.kill()

    async def end(self) -> None:
        """Switch the VM off, and wait until qemu is gone."""
        if self._deadline:
            self._deadline.cancel()
        self.switch_off()
        try:
            if self.machine.qemu:
                await self.machine.qemu.wait()
        finally:
            self._ended.set()
