"""A runner's settings, and a run's first half: check the bundle, plan the run, start the guest.

That half waits only through `enclave.base.waiting`, so a command can do it before it has a loop.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec.structs import replace

from attest.base.files import allow_more_open_files
from attest.base.net.connect_to import ConnectTo
from attest.base.net.proxy import Proxy
from attest.errors import BadInput, Refused
from enclave.backends import BACKENDS, get_backend, plan_launch, plans_slowly
from enclave.backends.seam import Launch
from enclave.backends.vm.options import VmOptions
from enclave.base.home import state_folder
from enclave.base.tasks import Tasks
from enclave.base.waiting import in_thread, without_loop
from enclave.bundle.stage import StagedBundle, stage, stage_if_known
from enclave.config import BundleConfig
from enclave.host import QUOTE_SOURCES
from enclave.host.identity import Enrolment
from enclave.host.quotes import QuoteSource
from enclave.jail.spec import Mount
from enclave.run.addresses import network_wait, parse_broker_url
from enclave.run.launch import Booting, boot
from enclave.run.origins import Origins, file_version
from enclave.run.paths import host_mounts
from enclave.services import Plan, Site, plan_services

if TYPE_CHECKING:
    from enclave.dev.client import DevelopmentOwner

Mounts = Mapping[str, Path]  # host folders, by their path in the manifest
_T = TypeVar("_T")


class Begun(NamedTuple):
    """A run whose first half is done."""

    source: Path  # the bundle
    plan: Plan
    mounts: Sequence[Mount]
    origins: Origins
    measuring: float  # seconds
    booting: Booting | None  # None in a VM, whose own runner starts the guest
    held: AsyncExitStack  # the bundle's copy, and the jail


class Launcher:
    """The base of `Runner`, which describes the arguments."""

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
        home: str | os.PathLike[str] | None = None,
        quote_sources: Mapping[str, type[QuoteSource]] = {},
        advise: bool = False,
        vm: VmOptions | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        if dev == bool(brokers):
            raise BadInput(
                "A run needs exactly one source of secrets.",
                "Give --dev, or --broker URL (dev=True, or brokers=[...]).",
            )
        if dev and relays:
            raise BadInput("The development broker has its own relay.", "Leave out --relay.")
        self._vm, self._progress = _vm_options(backend, vm, dev=dev), progress
        addresses = _addresses(brokers, "broker")
        self._site = site = Site(
            home=Path(home).absolute() if home else state_folder(),
            brokers=addresses,
            broker_wait=network_wait(host for host, _ in addresses),
            relays=_addresses(relays, "relay"),
            connect_to=[ConnectTo.parse(text) for text in connect_to],
            proxy=Proxy.choose(proxy, no_proxy),
            waive=frozenset(waive),
            advise=advise,
        )
        self._owner: DevelopmentOwner | None = None
        if dev:
            from enclave.dev import client

            self._owner = client.DevelopmentOwner(
                site.home, connect_to, site.proxy, vm=self._vm is not None
            )
        self._backend = backend
        self._source_classes = {**QUOTE_SOURCES, **quote_sources}
        self._sources: dict[tuple[object, ...], QuoteSource] = {}  # by enrolment and name
        self._runs = Tasks()
        self.home = site.home

    @contextmanager
    def begin_early(self, bundle: Path) -> Iterator[Path | StagedBundle | Begun]:
        """Start the guest of a run with no mounts before there is a loop, and yield it for `run`.

        Nothing lists the run or samples its limits yet. So `run` is left with whatever can be slow,
        and the caller may only import before it calls that: a guest that preloads does not wait.
        """
        if self._owner or self._vm:
            yield bundle
            return
        allow_more_open_files()
        began, held = time.monotonic(), AsyncExitStack()
        with stage_if_known(bundle) as staged:
            if staged is None or plans_slowly(staged, self._backend):
                yield staged or bundle
                return
            staging = time.monotonic() - began
            try:
                begun = without_loop(self._begin(held, staged, {}))
                yield begun._replace(measuring=staging + begun.measuring)
            finally:
                without_loop(held.aclose())  # it is empty if a run has taken it over

    async def _begin(
        self,
        held: AsyncExitStack,
        given: Path | StagedBundle,
        mounts: Mounts,
        on_name: Callable[[str], None] = lambda _: None,
    ) -> Begun:
        bundle = given.source if isinstance(given, StagedBundle) else given
        began, origins = time.monotonic(), Origins(bundle)
        staging = nullcontext(given) if isinstance(given, StagedBundle) else stage(bundle)
        staged = await in_thread(staging.__enter__)
        held.push(staging)
        on_name(staged.config.agent.name)
        is_slow = plans_slowly(staged, self._backend)
        launch = await _planned(is_slow, lambda: plan_launch(staged, self._backend))
        if self._vm and self._vm.at:  # its evidence is whatever that machine has
            launch = replace(launch, simulated=staged.config.broker.simulated)
        measuring = time.monotonic() - began

        await self._check_broker(staged.config, launch)
        enrolment = Enrolment(self._site.home, staged.config.broker)
        origins.add_file(enrolment.file)
        tee = self._source(launch.tee, enrolment) if launch.simulated and not self._vm else None
        tpm = self._source("tpm", enrolment) if staged.config.tpm else None
        folders = {os.path.normpath(path): Path(folder) for path, folder in mounts.items()}
        mounted = host_mounts(staged.config, folders, self._site.home, bundle)
        plan = Plan(self._site, staged, launch, folders, tee, tpm)
        origins.add_mounts(mounted)
        booting = None
        if not self._vm:
            services = await _planned(is_slow, lambda: plan_services(plan))
            booting = await held.enter_async_context(boot(plan, services, mounted))
        return Begun(bundle, plan, mounted, origins, measuring, booting, held)

    async def _check_broker(self, config: BundleConfig, launch: Launch) -> None:
        if launch.simulated and not config.broker.simulated:
            raise Refused(
                "simulated-evidence",
                f"This bundle pins a hardware broker, which refuses the {launch.backend} "
                "backend's simulated evidence.",
                "Run it with gramine-sgx or in a confidential VM, or build it for a broker made "
                "with `init --simulated`.",
            )
        if self._owner:
            await self._owner.prepare(config)

    def _source(self, name: str, enrolment: Enrolment) -> QuoteSource:
        if (key := (enrolment.file, file_version(enrolment.file), name)) not in self._sources:
            self._sources[key] = self._source_classes[name](enrolment)
        return self._sources[key]


def _addresses(urls: Sequence[str], option: str) -> list[tuple[str, int]]:
    return [parse_broker_url(url, option) for url in ([urls] if isinstance(urls, str) else urls)]


async def _planned(is_slow: bool, plan: Callable[[], _T]) -> _T:
    return await in_thread(plan) if is_slow else plan()


def _vm_options(backend: str | None, chosen: VmOptions | None, *, dev: bool) -> VmOptions | None:
    """None unless the backend is a VM's."""
    if backend and backend in BACKENDS and get_backend(backend).in_vm:
        if dev and chosen and chosen.at and not chosen.image:
            raise BadInput(
                "The development broker is simulated, so it refuses a rented VM's evidence.",
                "Give --broker URL, or leave out --vm-at.",
            )
        return chosen or VmOptions()
    if chosen not in (None, VmOptions()):
        raise BadInput("The --vm options are for a VM's backend.", "Add --backend vm.")
    return None
