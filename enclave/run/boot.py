"""Starts a guest in its jail, where it boots and then waits to be answered.

A first run imports what answers it only afterwards, so keep those modules out of this one.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from attest.base.net.connect_to import ConnectTo
from attest.base.net.proxy import Proxy
from enclave.backends import Launch
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.host.identity import Host
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Listen, Mount
from enclave.run.addresses import Address
from enclave.run.console import Console
from enclave.services.gateway import NetworkPlan

if TYPE_CHECKING:
    from enclave.services.rooms.service import Rooms
    from enclave.services.sealed.transfer import Porter

CONTROL = Listen(*layout.RUNNER_ADDRESS)
REPORTS = Listen(*layout.RUNNER_ADDRESS, udp=True)  # of the audit hook
SEALING_SECONDS = 30.0  # beyond the agent's grace, for a guest that has outputs to seal


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """What the host adds to a bundle. None of it is measured, and none of it allows anything."""

    host: Host
    brokers: Sequence[Address]
    relays: Sequence[Address]  # none means the brokers themselves
    mounts: Sequence[Mount]
    connect_to: Sequence[ConnectTo]
    waive: frozenset[str]
    bundle: Path  # the root of its staged copy
    home: Path
    proxy: Proxy | None = None
    rooms: "Rooms | None" = None
    porter: "Porter | None" = None


class Booting(msgspec.Struct, frozen=True):
    jail: Jail
    console: Console
    network: NetworkPlan
    grace: float
    began: float  # on the monotonic clock


@asynccontextmanager
async def boot(config: BundleConfig, launch: Launch, site: Site) -> AsyncIterator[Booting]:
    began = time.monotonic()
    network = NetworkPlan(config.network)
    grace = layout.GRACE_SECONDS + SEALING_SECONDS * bool(site.porter and site.porter.outputs)
    stderr = [Listen(*layout.STDERR_ADDRESS)] if launch.library_os else []
    calls = [each.listener for each in (site.rooms, site.porter) if each]
    host_folders = [
        msgspec.structs.replace(mount, target=launch.host_folders + mount.target)
        for mount in site.mounts
    ]
    with closing(Console()) as console:
        spec = JailSpec(
            launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            mounts=[*launch.mounts, *host_folders],
            limits=config.limits,
            defaults=jail_defaults(),
            enclaves=launch.enclaves,
            files=network.files,
            in_memory=[] if launch.library_os else [each.path for each in config.sealed],
            listeners=[CONTROL, *stderr, *calls, REPORTS, *network.listeners],
            stdin=console.stdin.theirs,
            stdout=console.stdout.theirs,
            stderr=console.stderr.theirs,
            waive=site.waive,
            grace=grace,
            hold_clock=True,
        )
        async with start_jail(spec) as jail:
            console.handed_over()
            for listener in stderr:
                console.take_stderr_from(jail.sockets[listener])
            yield Booting(jail, console, network, grace, began)
