"""Starts a guest in its jail, where it boots and then waits to be answered.

A first run imports what answers it only afterwards, so keep those modules out of this one.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from msgspec.structs import replace

from enclave.contract import layout
from enclave.events.console import Console
from enclave.events.progress import Progress
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec, Listen, Mount
from enclave.services import Plan, Run, RunService

CONTROL = Listen(*layout.RUNNER_ADDRESS)


@asynccontextmanager
async def boot(
    run_id: str, plan: Plan, services: Sequence[RunService], mounts: Sequence[Mount]
) -> AsyncIterator[Run]:
    """Launch the jail, with the host's folders and with all that the services ask for."""
    progress, launch, config = Progress(), plan.launch, plan.bundle.config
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
            listeners=[CONTROL, *stderr, *(at for each in services for at in each.listeners)],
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
