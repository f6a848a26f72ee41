"""Launches a planned run in a jail on this machine.

A first run imports what answers its guest only while that boots, so those imports lie in functions.
"""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from enclave.base.tasks import Tasks
from enclave.contract import layout
from enclave.events.console import Console
from enclave.events.report import Progress
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import JailLaunch, launch_jail
from enclave.jail.spec import JailSpec, Listen, Mount
from enclave.services import Plan, Run, RunService

if TYPE_CHECKING:
    from enclave.run.instance import Instance


class Booting(NamedTuple):
    """A guest that has been started. Until something answers it, it can only preload."""

    plan: Plan
    services: Sequence[RunService]
    jail: JailLaunch
    console: Console
    began: float


_STDERR = Listen(*layout.STDERR_ADDRESS)


@asynccontextmanager
async def launch_here(
    run_id: str,
    plan: Plan,
    services: Sequence[RunService],
    mounts: Sequence[Mount],
    make: Callable[[Run], "Instance"] | None = None,
) -> AsyncIterator["Instance"]:
    """Enter with the guest booting, and with its supervisor and services answering."""
    async with boot(plan, services, mounts) as booting, attend(run_id, booting, make) as instance:
        yield instance


@asynccontextmanager
async def attend(
    run_id: str, booting: Booting, make: Callable[[Run], "Instance"] | None = None
) -> AsyncIterator["Instance"]:
    """Enter with the guest's supervisor and services answering."""
    plan, services, console = booting.plan, booting.services, booting.console
    jail, progress = booting.jail.follow(), Progress()
    progress.began = booting.began
    if plan.launch.library_os:
        console.take_stderr_from(jail.sockets[_STDERR])
    from enclave.events.recorder import Recorder  # while the guest boots
    from enclave.run.instance import Instance

    run = Run(run_id, plan, services, jail, console, progress, Recorder(run_id, plan.bundle.config))
    async with AsyncExitStack() as stack:
        instance = (make or Instance)(run)
        for service in services:
            await stack.enter_async_context(service.serving(run))
        stack.push_async_callback((background := Tasks()).cancel)
        background.start(instance.supervisor.serve())
        yield instance


@asynccontextmanager
async def boot(
    plan: Plan, services: Sequence[RunService], mounts: Sequence[Mount]
) -> AsyncIterator[Booting]:
    """Launch the jail, with the host's folders and with all that the services ask for."""
    began, launch, config = time.monotonic(), plan.launch, plan.bundle.config
    control = Listen(*layout.RUNNER_ADDRESS)
    stderr = [_STDERR] if launch.library_os else []
    host_folders = [replace(each, target=launch.host_folders + each.target) for each in mounts]
    with closing(Console()) as console:
        spec = JailSpec(
            launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            mounts=[*launch.mounts, *host_folders],
            limits=config.limits,
            defaults=jail_defaults(),
            enclaves=launch.enclaves,
            files={path: data for each in services for path, data in each.files.items()},
            in_memory=[path for each in services for path in each.in_memory],
            listeners=[control, *stderr, *(at for each in services for at in each.listeners)],
            stdin=console.stdin.theirs,
            stdout=console.stdout.theirs,
            stderr=console.stderr.theirs,
            waive=plan.site.waive,
            grace=layout.GRACE_SECONDS + sum(each.grace for each in services),
            hold_clock=True,
        )
        async with launch_jail(spec) as jail:
            console.handed_over()
            yield Booting(plan, services, jail, console, began)
