"""Starts a VM, or reaches a rented one, and gives its end of the carrier.

qemu and swtpm each run in a jail of their own. So they have no network, see only their own files,
and end with the runner however it ends.
"""

import asyncio
import itertools
import math
import os
import shutil
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from attest.base.files import opened
from attest.base.net.urls import parse_url
from attest.errors import BadInput, Unavailable
from enclave.backends import get_backend
from enclave.backends.vm import accelerator, qemu
from enclave.backends.vm.image import Image, read_image
from enclave.backends.vm.options import VmOptions
from enclave.base.leftovers import temporary_folder
from enclave.carrier.prelude import TCP_PORT
from enclave.carrier.pumps import in_thread, keep_alive
from enclave.events.report import one_line
from enclave.host.identity import Enrolment
from enclave.host.vm.paravisor import paravisor_of, provision
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Mount
from enclave.services import Plan
from enclave.services.gateway.dial import Dialler

REACH_SECONDS = 120.0  # a rented VM takes its next run only once it has booted again
MAX_CPUS, MIN_MEMORY_MIB = 255, 256
_RETRY_SECONDS = 0.5
_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")
_TPM_STATE, _TPM_SOCKET = "/var/lib/swtpm", "/run/tpm"


class Machine(NamedTuple):
    """A VM that is booting or has booted."""

    carrier: socket.socket
    vek: bytes = b""  # of a simulated chip
    boot: dict[str, str] = {}  # noqa: RUF012 (never changed) what a simulated one should measure
    qemu: Jail | None = None  # None for a rented VM
    last_words: Callable[[], str] = lambda: ""  # qemu's own, never the VM's


@asynccontextmanager
async def rented(
    plan: Plan, options: VmOptions, say: Callable[[str], None]
) -> AsyncIterator[Machine]:
    """Connect to a VM that waits for its one run."""
    address, boot = options.at or "", {}
    if options.image and plan.launch.simulated:
        boot = _expected(read_image(Path(options.image)), Path(options.firmware or qemu.FIRMWARE))
    remedy = f"Write it as HOST or HOST:PORT. The VM listens on port {TCP_PORT}."
    has_port = address.strip().rpartition(":")[2].isdecimal() and ":" in address
    text = f"https://{address.strip()}" + ("" if has_port else f":{TCP_PORT}")
    url, loop = parse_url(text, "The address in --vm-at", remedy), asyncio.get_running_loop()
    dialler, deadline = Dialler(proxy=plan.site.proxy), loop.time() + REACH_SECONDS
    for attempt in itertools.count():
        try:
            connection = await dialler.dial(url.host, url.port, private=True, timeout=10)
            break
        except Unavailable as problem:
            if loop.time() > deadline:
                raise Unavailable(
                    f"No VM answered at {url.host} port {url.port} in {REACH_SECONDS:.0f} s: "
                    f"{problem.cause}.",
                    "Check that it has booted the image, is serving no other run, and that its "
                    "firewall admits this machine.",
                ) from None
            if not attempt:
                say(f"no VM answers at {address} yet; trying for {REACH_SECONDS:.0f} s")
            await asyncio.sleep(_RETRY_SECONDS)
    with connection:
        keep_alive(connection)
        yield Machine(connection, boot=boot)


@asynccontextmanager
async def local(
    plan: Plan, options: VmOptions, memory_mib: int, say: Callable[[str], None]
) -> AsyncIterator[Machine]:
    """Boot the image with qemu. `memory_mib` is what the run needs."""
    tee, limits = plan.launch.tee, plan.bundle.config.limits
    if options.image and tee == "snp":
        options = _as_exported(options, read_image(Path(options.image)))
    usual = min(max(2, math.ceil(limits.cpus or 0)), os.cpu_count() or 1)
    size = qemu.Machine(
        memory_mib=memory_mib if options.memory is None else options.memory,
        cpus=usual if options.cpus is None else options.cpus,
        carrier=0,
    )
    _check(plan, options, size)
    image = await in_thread(lambda: _image(options, say))
    firmware = Path(options.firmware or qemu.FIRMWARE).absolute()
    mounts = [Mount(each, str(each), trusted=True) for each in (image.folder, firmware)]
    vek, boot, devices = b"", {}, ["/dev/kvm"]
    async with AsyncExitStack() as stack:
        if tee == "snp":
            digest = bytes.fromhex(plan.launch.measurement)
            argv = qemu.snp(image, size, firmware, cpu=options.cpu or "", host_data=digest)
            devices.append("/dev/sev")
        elif tee == "tdx":
            argv = qemu.tdx(image, size, firmware)
            mounts.append(Mount(qemu.QUOTE_SERVICE, str(qemu.QUOTE_SERVICE), service=True))
        else:
            tpm, vek = await _start_vtpm(stack, plan, firmware)
            chosen = await in_thread(lambda: accelerator.choose(image))
            argv = qemu.simulated(
                image, size, tpm=Path(_TPM_SOCKET), accelerator=chosen, firmware=firmware
            )
            mounts.append(Mount(tpm, _TPM_SOCKET, trusted=True))
            boot = _expected(image, firmware)
            devices = devices if chosen == "kvm" else []
        mounts += [Mount(Path(path), path, device=True, trusted=True) for path in devices]
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with theirs:
            jail, last_words = await start_confined(stack, argv, mounts, theirs)
        yield Machine(ours, vek, boot, jail, last_words)


def _as_exported(options: VmOptions, image: Image) -> VmOptions:
    """The launch digest is for one kind and number of processors."""
    if snp := image.description.snp:
        return replace(options, cpu=options.cpu or snp.cpu, cpus=options.cpus or snp.cpus)
    return options


def _check(plan: Plan, options: VmOptions, size: qemu.Machine) -> None:
    if not (1 <= size.cpus <= MAX_CPUS and size.memory_mib >= MIN_MEMORY_MIB):
        raise BadInput(f"A VM has 1 to {MAX_CPUS} processors, and at least {MIN_MEMORY_MIB} MiB.")
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    if size.memory_mib > whole:
        raise Unavailable(
            f"The VM needs {size.memory_mib:,} MiB, and this machine has {whole:,}.",
            "It holds the bundle and every mounted folder in memory. Mount less, lower `memory` "
            "under [limits], or give --vm-memory.",
        )
    if options.firmware and not os.path.isfile(options.firmware):
        raise BadInput(f"There is no file {options.firmware}.", "Check --vm-firmware.")
    if plan.launch.simulated:
        qemu.require()
        return
    for checks in get_backend(plan.launch.backend).checks().values():
        if failed := next((check for check in checks if not check.ok), None):
            raise Unavailable(f"{failed.name}: {failed.detail}.", failed.remedy)
    # The owner's grant pins these, so no default could be right.
    needed = ("image", "firmware", "cpus", "cpu" if plan.launch.tee == "snp" else "memory")
    if missing := [f"--vm-{name}" for name in needed if not getattr(options, name)]:
        raise BadInput(
            f"The {plan.launch.backend} backend needs {', '.join(missing)}.",
            "They are measured, so give those that the owner allowed.",
        )


def _expected(image: Image, firmware: Path) -> dict[str, str]:
    """For the development broker's grant. It is computed, and never read from the boot."""
    return {**image.description.expected["azure-snp"], "paravisor": paravisor_of(firmware)}


def _image(options: VmOptions, say: Callable[[str], None]) -> Image:
    if options.image:
        return read_image(Path(options.image))
    from enclave.builder.vm import cached_image

    return cached_image(say)


async def _start_vtpm(stack: AsyncExitStack, plan: Plan, firmware: Path) -> tuple[Path, bytes]:
    """Return the path of swtpm's control socket, and the certificate of the chip behind it."""
    if not shutil.which("swtpm"):
        raise Unavailable("A simulated VM needs swtpm.", "Install it: sudo apt-get install swtpm")
    folder = stack.enter_context(temporary_folder("enclave-vtpm-"))
    enrolment = Enrolment(plan.site.home, plan.bundle.config.broker)
    vek = await asyncio.to_thread(provision, folder / "state", enrolment, firmware)
    argv = ["swtpm", "socket", "--tpm2", "--tpmstate", f"dir={_TPM_STATE}"]
    state = Mount(folder / "state", _TPM_STATE, writable=True, trusted=True)
    with ExitStack() as held:
        listener = private_listener(folder / "control", held)
        await start_confined(stack, [*argv, "--ctrl", "type=unixio,fd=0"], [state], listener)
    return folder / "control", vek


def private_listener(path: Path, held: ExitStack) -> socket.socket:
    """A unix socket in a private folder. Its name is short, however long that folder's path is."""
    folder = held.enter_context(opened(path.parent, os.O_PATH))
    listener = held.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(f"/proc/self/fd/{folder}/{path.name}")
    listener.listen(socket.SOMAXCONN)
    return listener


async def start_confined(
    stack: AsyncExitStack, argv: Sequence[str], mounts: Sequence[Mount], stdin: socket.socket
) -> tuple[Jail, Callable[[], str]]:
    """Run one of the host's programs in a jail. The function gives what it wrote to stderr."""
    program = Path(shutil.which(argv[0]) or argv[0]).resolve()
    # A program outside /usr, such as conda's, finds its libraries and data beside its folder.
    prefix = [] if program.is_relative_to("/usr") else [program.parent]
    prefix += [each.with_name(name) for each in prefix for name in ("lib", "share")]
    shown = [path for path in (*map(Path, _SYSTEM), *prefix) if path.exists()]
    needed = [m for m in mounts if not any(map(Path(m.target).is_relative_to, shown))]
    errors, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # when it is full, the rest is lost
    stack.callback(os.close, errors)
    try:
        spec = JailSpec(
            [str(program), *argv[1:]],
            mounts=[*(Mount(path, str(path), trusted=True) for path in shown), *needed],
            stdin=stdin.fileno(),
            stderr=theirs,
        )
        jail = await stack.enter_async_context(start_jail(spec))
    finally:
        os.close(theirs)

    def last_words() -> str:
        with suppress(BlockingIOError):
            return one_line(" ".join(os.read(errors, 2**16).decode(errors="replace").split()[-60:]))
        return ""

    return jail, last_words
