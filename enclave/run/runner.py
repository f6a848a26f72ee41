"""The runner: launches bundles on this host, any number at once."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from attest.base.files import allow_more_open_files
from attest.base.net.proxy import Proxy
from attest.errors import BadInput, Refused
from enclave.backends import Launch, plan_launch
from enclave.base.home import state_folder
from enclave.base.leftovers import remove_leftovers
from enclave.bundle.stage import StagedBundle, stage
from enclave.config import BundleConfig
from enclave.control.registry import Registry
from enclave.control.starting import Killed, StartingRun
from enclave.events.report import Result
from enclave.host.identity import Enrolment, Host
from enclave.run.addresses import parse_broker_url
from enclave.run.boot import Site, boot
from enclave.run.mounts import host_mounts
from enclave.run.request import Request, RunOptions
from enclave.services.gateway import ConnectTo

if TYPE_CHECKING:
    from enclave.control.live import LiveRun
    from enclave.dev.client import DevelopmentOwner
    from enclave.run.instance import Instance
    from enclave.run.pool import Pool

PathLike = str | os.PathLike[str]
Mounts = Mapping[str, Path]  # host folders, by their path in the manifest
_T = TypeVar("_T")


class Runner:
    """Use as `async with Runner(dev=True) as runner`, or with `brokers=[url]`.

    `connect_to` holds "HOST:PORT:HOST:PORT" reroutings of allowed hosts. `waive` names the
    limits that may go unenforced where this machine cannot enforce them. `home` is where
    to look for this host's enrolments, in place of ENCLAVE_HOME. `relays` are where the
    owner's relay listens, if not with the brokers. `proxy` is the URL of an HTTP proxy to leave
    by, and `no_proxy` what to reach directly; both default to the environment's.
    """

    def __init__(
        self,
        *,
        dev: bool = False,
        brokers: Sequence[str] = (),
        relays: Sequence[str] = (),
        backend: str | None = None,
        connect_to: Sequence[str] = (),
        proxy: str | None = None,
        no_proxy: Sequence[str] = (),
        waive: Iterable[str] = (),
        home: PathLike | None = None,
    ) -> None:
        if dev == bool(brokers):
            raise BadInput(
                "A run needs exactly one source of secrets.",
                "Give --dev, or --broker URL (dev=True, or brokers=[...]).",
            )
        if dev and relays:
            raise BadInput("The development broker has its own relay.", "Leave out --relay.")
        self._home = Path(home).absolute() if home else state_folder()
        self._proxy = Proxy.choose(proxy, no_proxy)
        self._owner: DevelopmentOwner | None = None
        if dev:
            from enclave.dev import client

            self._owner = client.DevelopmentOwner(self._home, connect_to, self._proxy)
        urls = [brokers] if isinstance(brokers, str) else brokers
        self._brokers = [parse_broker_url(url) for url in urls]
        urls = [relays] if isinstance(relays, str) else relays
        self._relays = [parse_broker_url(url, "relay") for url in urls]
        self._backend = backend
        self._connect_to = [ConnectTo.parse(text) for text in connect_to]
        self._waive = frozenset(waive)
        self._hosts: dict[Path, Host] = {}
        self._runs: set[asyncio.Task[Result]] = set()
        self._registry = Registry(self._home)
        self._resources: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        allow_more_open_files()
        remove_leftovers()
        async with AsyncExitStack() as resources:
            await resources.enter_async_context(self._registry)
            if self._owner:
                await resources.enter_async_context(self._owner)
                self._brokers = [self._owner.address]
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        resources, self._resources = self._resources, None
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)
        self._hosts.clear()
        if resources:
            await resources.aclose()

    async def run(
        self,
        bundle: PathLike,
        *,
        mounts: Mounts | None = None,
        starting: StartingRun | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Attest the bundle, run its agent to the end, and report.

        Once an enclave is launched every outcome is a `Result`, a refusal included; what keeps
        one from launching raises a `Problem`. Cancelling kills the agent at once. `starting`
        is the run's entry from `Runner.starting`, if the caller had to build the bundle first.
        """
        request = Request(**options)

        async def whole_run() -> Result:
            try:
                async with self._launch(Path(bundle), mounts or {}, starting) as instance:
                    return await self._serve(instance, request)
            except Killed as killed:
                return killed.result

        # A task of its own, so that leaving the runner ends the runs that are still going.
        run = asyncio.create_task(whole_run())
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        return await run

    def pool(self, bundle: PathLike, *, size: int, mounts: Mounts | None = None) -> "Pool":
        """Keep `size` enclaves booted: `async with runner.pool(...) as pool: await pool.run()`."""
        from enclave.run.pool import Pool

        return Pool(lambda: self._launch(Path(bundle), mounts or {}), self._serve, size)

    def starting(self, name: str) -> AbstractAsyncContextManager[StartingRun]:
        """List a run whose bundle the block has yet to build, and then gives to `run(starting=)`.

        A kill before its launch cancels the block, and raises `Killed`.
        """
        return self._registry.starting(name)

    def runs(self) -> list["LiveRun | StartingRun"]:
        """This runner's runs, and its pools' enclaves. Each can be killed, or lose a rule."""
        return self._registry.runs()

    async def _serve(self, instance: "Instance", request: Request) -> Result:
        request.check(instance.config)
        if self._owner:
            if request.job is not None:
                raise BadInput(
                    "The development broker makes a job for each run by itself.",
                    "--job goes with --broker.",
                )
            if instance.porter:
                return await self._owner.serve_sealed(instance, instance.porter, request)
            return await self._owner.serve(instance, request)
        if request.secrets:
            raise BadInput(
                "Secrets come from the broker, never from the host.",
                "Use `enclave broker secret set`; --secret goes with --dev.",
            )
        if request.inputs:
            raise BadInput(
                "The owner chooses sealed inputs, never the host.",
                "Use `enclave broker job create --input`; `run --input` goes with --dev.",
            )
        if instance.porter and request.job is None:
            raise BadInput(
                "This bundle has sealed folders, and runs only with a job.",
                "The owner makes one with `enclave broker job create`. Give its id with --job.",
            )
        if instance.porter:
            instance.porter.require_inputs()
        return await instance.serve(request, request.job_id)

    @asynccontextmanager
    async def _launch(
        self, bundle: Path, mounts: Mounts, run: StartingRun | None = None
    ) -> AsyncIterator["Instance"]:
        async with AsyncExitStack() as stack:
            run = run or await stack.enter_async_context(self.starting(bundle.name))
            began = time.monotonic()
            staging = stage(bundle)
            staged = await asyncio.to_thread(staging.__enter__)
            stack.push(staging)
            run.name = staged.config.agent.name
            launch = await _planned(staged, lambda: plan_launch(staged, self._backend))
            measuring = time.monotonic() - began

            host = await self._host_for(staged.config, launch)
            rooms = None
            if terms := staged.config.exec:
                from enclave.services.rooms.service import Rooms

                rooms = await _planned(
                    staged, lambda: Rooms(staged, terms, launch, host, self._waive)
                )
            folders, porter = host_mounts(staged.config, mounts, self._home, bundle), None
            if staged.config.sealed:
                from enclave.services.sealed.transfer import Porter

                porter = Porter(staged.config, mounts)
            site = Site(
                host=host,
                brokers=self._brokers,
                relays=self._relays,
                mounts=folders,
                connect_to=self._connect_to,
                proxy=self._proxy,
                waive=self._waive,
                bundle=staged.root,
                home=self._home,
                rooms=rooms,
                porter=porter,
            )
            guest = await stack.enter_async_context(boot(staged.config, launch, site))
            from enclave.run.instance import Instance  # while the guest boots

            instance = Instance(staged.config, launch, site, guest, run.id)
            instance.supervisor.record("measured", measuring)
            await stack.enter_async_context(instance.answering())
            await stack.enter_async_context(self._registry.launched(run, instance.live, staged))
            await host.prepare(tpm=staged.config.tpm)
            yield instance

    async def _host_for(self, config: BundleConfig, launch: Launch) -> Host:
        if launch.simulated and not config.broker.simulated:
            raise Refused(
                "simulated-evidence",
                f"This bundle pins a hardware broker, which refuses the {launch.backend} "
                "backend's simulated evidence.",
                "Run it with gramine-sgx, or build it for a broker made with `init --simulated`.",
            )
        if self._owner:
            await self._owner.prepare(config)
        if self._resources is None:
            raise RuntimeError("use the Runner in an `async with` block")
        enrolment = Enrolment(self._home, config.broker)
        host = self._hosts.get(enrolment.folder)
        if host is None:
            host = self._hosts[enrolment.folder] = Host(enrolment)
            self._resources.push_async_callback(host.close)
        host.require(platform=launch.simulated, tpm=config.tpm)
        return host


async def _planned(bundle: StagedBundle, plan: Callable[[], _T]) -> _T:
    """Deriving MRENCLAVE takes a second. Any other plan takes less than a thread would."""
    return await asyncio.to_thread(plan) if bundle.config.gramine else plan()
