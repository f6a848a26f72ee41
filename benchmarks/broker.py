"""The broker's CPU for a release, the floor under it, and its memory in a flood of junk.

A release is what `enclave bench --targets --only release` times. With --close, each also closes
its run on that connection, as a guest does. In a trickle, each guest sends its quotes as it gets
them, and the broker sleeps between requests. In a burst, all send theirs together.

The same guests also call three servers that do only what no broker can leave out: the cryptography
on bare sockets, the same on the broker's own listener, and that with the evidence parsed and the
store's rows written. See benchmarks/floors/release.py.
"""

import asyncio
import copy
import json
import multiprocessing
import os
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import SimpleNamespace

from attest.broker.store.location import store_path
from attest.identity import BrokerIdentity
from attest.wire import kbs
from attest.wire.encoding import unb64url
from benchmarks import floors
from benchmarks.floors import release as floor
from benchmarks.harness import Bench, Figures
from enclave.bench.broker.deployment import Guest, ServedBroker, new_key
from enclave.bench.broker.releases import release, release_ms, verification_ms
from enclave.guest.broker import pinned_context
from enclave.services.rehearsal.inspecting import status
from tests.attest.broker.harness import HELLO, Wire, pinned
from tests.attest.broker.runs.support import last_word

ROUNDS = 9
FLOODERS = 600  # more than the listener has room for
LARGE_JUNK = b"x" * (kbs.MAX_MESSAGE_BYTES - 1)


def _peak_megabytes(pid: int) -> int:
    return round(status(pid, "VmHWM") * 1024 / 1e6)


def _close(identity: BrokerIdentity, guest: Guest, reply: dict) -> None:
    lease = json.loads(unb64url(reply[kbs.EXTENSION]["lease"].split(".")[1]))
    holder = SimpleNamespace(identity=identity, lease=lease, claims={"job": None}, key=guest.key)
    guest.request(kbs.CLOSE_PATH, last_word(holder))


def _flood_forever(address: tuple[str, int], identity: BrokerIdentity) -> None:
    tls = pinned(identity)

    async def send_junk(body: bytes) -> None:
        while True:
            with suppress(OSError, EOFError), closing(await Wire.open(address, tls)) as wire:
                while True:
                    _, headers, _ = await wire.send(kbs.AUTH_PATH, HELLO)
                    cookie = {"Cookie": headers["set-cookie"].partition(";")[0]}
                    await wire.send(kbs.ATTEST_PATH, body, cookie)

    async def flood() -> None:
        bodies = [b"{}" if number % 12 else LARGE_JUNK for number in range(FLOODERS)]
        await asyncio.gather(*map(send_junk, bodies))

    asyncio.run(flood())


def _under_flood(broker: ServedBroker, seconds: float) -> dict[str, int]:
    """How many honest releases succeeded, and how many lost their connection."""
    flood = multiprocessing.get_context("spawn").Process(
        target=_flood_forever, args=(broker.address, broker.identity), daemon=True
    )
    flood.start()
    while len(os.listdir(f"/proc/{broker.pid}/fd")) < FLOODERS // 2 and flood.is_alive():
        time.sleep(0.1)
    outcomes, end = {"released": 0, "dropped": 0}, time.monotonic() + seconds
    try:
        while time.monotonic() < end:
            try:
                release(broker)
                outcomes["released"] += 1
            except OSError:
                outcomes["dropped"] += 1
    finally:
        flood.kill()
        flood.join()
    return outcomes


async def run(bench: Bench, *, each: int = 3, close: bool = False, flood: float = 6.0) -> None:
    """In a round, 32 guests make `each` releases. The flood lasts `flood` seconds."""
    if bench.quick:
        each, flood = 1, 0.2

    def cpu(server: ServedBroker, **options: object) -> Figures:
        return {"CPU, ms": release_ms(server, each, **options)}

    with ExitStack() as held:
        broker = ServedBroker(bench.folder, held, {"key": new_key()})
        trials = {"a P-256 verification": lambda: {"CPU, ms": verification_ms()}}
        replies = []
        release(broker, then=lambda _, reply: replies.append(reply))
        sample = {"store": store_path(bench.folder / "broker"), "reply": replies[0]}
        for name, serve in (
            ("on bare sockets", floor.bare),
            ("on the listener", floor.on_listener),
            ("with the formats", partial(floor.with_formats, **sample)),
        ):
            least = copy.copy(broker)
            started = floors.started(serve, bench.folder / name, broker.secrets["key"])
            least.pid, (least.address, root) = held.enter_context(started)
            least.tls = pinned_context(root)
            trials[f"floor, {name}"] = partial(cpu, least)
        then = partial(_close, broker.identity) if close else None
        trials["burst"] = partial(cpu, broker, then=then)
        trials["trickle"] = partial(cpu, broker, then=then, burst=False)
        await bench.compare(trials)
        bench.note("peak memory, MB", "before the flood", _peak_megabytes(broker.pid))
        if flood:
            for outcome, count in _under_flood(broker, flood).items():
                bench.note("honest runs in the flood", outcome, count)
            bench.note("peak memory, MB", "after the flood", _peak_megabytes(broker.pid))
