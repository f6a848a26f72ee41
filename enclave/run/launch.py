"""Launches a planned run in a jail on this machine.

A first run imports what answers its guest only while that boots, so those imports lie in functions.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import TYPE_CHECKING

from msgspec.structs import replace

from enclave.base.tasks import Tasks
from enclave.contract import layout
from enclave.events.console import Console
from enclave.events.report import Progress
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec, Listen, Mount
from enclave.services import Plan, Run, RunService

if TYPE_CHECKING:
    from enclave.run.instance import Instance


@asynccontextmanager
async def launch_here(
    run_id: str,
    plan: Plan,
    services: Sequence[RunService],
    mounts: Sequence[Mount],
    make: Callable[[Run], "Instance"] | None = None,
) -> AsyncIterator["Instance"]:
    """Enter with the guest booting, and with its supervisor and services answering."""
    async with AsyncExitStack() as stack:
        run = await stack.enter_async_context(_boot(run_id, plan, services, mounts))
        from enclave.run.instance import Instance  # while the guest boots

        instance = (make or Instance)(run)
        for service in services:
            await stack.enter_async_context(service.serving(run))
        stack.push_async_callback((background := Tasks()).cancel)
        background.start(instance.supervisor.serve())
        yield instance


@asynccontextmanager
async def _boot(
    run_id: str, plan: Plan, services: Sequence[RunService], mounts: Sequence[Mount]
) -> AsyncIterator[Run]:
    """Launch the jail, with the host's folders and with all that the services ask for."""
    progress, launch, config = Progress(), plan.launch, plan.bundle.config
    control = Listen(*layout.RUNNER_ADDRESS)
    stderr = [Listen(*layout.STDERR_ADDRESS)] if launch.library_os else []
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
        async with start_jail(spec) as jail:
            console.handed_over()
            for listener in stderr:
                console.take_stderr_from(jail.sockets[listener])
            from enclave.events.recorder import Recorder  # while the guest boots

            yield Run(run_id, plan, services, jail, console, progress, Recorder(run_id, config))
