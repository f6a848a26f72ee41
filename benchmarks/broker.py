"""Releases per broker CPU-second, and its peak memory before and after a flood of junk.

The broker is `enclave broker serve`, on disk with its audit log. A release is a new TLS connection,
a challenge, a simulated SGX quote, a quote from swtpm, and one secret, which is checked. With
--close, each also closes its run on that connection, as a guest does.

One process and one TPM make quotes more slowly than the broker checks them, so there are two
figures. In a trickle, each guest sends its quotes as it gets them, and the broker sleeps between
requests. In a burst, all send theirs together, as many hosts would, and the broker is kept busy.
"""

import asyncio
import json
import multiprocessing
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from attest.broker import open_broker
from attest.identity import BrokerIdentity
from attest.wire import jwe, kbs
from attest.wire.encoding import unb64url
from attest.wire.keys import CURVE
from benchmarks.harness import Bench, Figures
from enclave.host.simulation import init_simulated_broker, simulation_kit
from enclave.host.tpm.enrolment import endorsement
from enclave.host.tpm.quoting import TpmQuoter
from sim.sgx.platform import Platform
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmFactory
from tests.attest.broker.harness import AGENT, HELLO, VALUE, Guest, Machine, Wire, grant, pinned
from tests.attest.broker.runs.support import last_word
from tests.support import ENCLAVE

ROUNDS = 5
TICKS = os.sysconf("SC_CLK_TCK")
FLOODERS = 600  # more than the listener has room for
LARGE_JUNK = b"x" * (kbs.MAX_MESSAGE_BYTES - 1)


@dataclass
class _Broker:
    pid: int
    address: tuple[str, int]
    identity: BrokerIdentity
    machine: Machine | None
    closes: bool = False

    def __post_init__(self) -> None:
        self.tls = pinned(self.identity)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / TICKS

    def peak_megabytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6)

    async def challenged(self, wire: Wire) -> tuple[str, dict[str, str]]:
        _, headers, reply = await wire.send(kbs.AUTH_PATH, HELLO)
        return reply["nonce"], {"Cookie": headers["set-cookie"].partition(";")[0]}

    async def release(self, others: asyncio.Barrier | None = None) -> None:
        guest = Guest(self.address, self.identity, self.machine)
        with closing(await Wire.open(self.address, self.tls)) as wire:
            guest.nonce, cookie = await self.challenged(wire)
            evidence = json.dumps(guest.evidence()).encode()
            if others:
                await others.wait()
            status, _, reply = await wire.send(kbs.ATTEST_PATH, evidence, cookie)
            assert status == 200, reply
            _, _, sealed = await wire.send(kbs.secret_path(AGENT, "key"), None, cookie)
            if self.closes:
                guest.lease = json.loads(unb64url(reply[kbs.EXTENSION]["lease"].split(".")[1]))
                status, _, reply = await wire.send(kbs.CLOSE_PATH, last_word(guest))
                assert status == 200, reply
        assert jwe.decrypt(sealed, guest.key) == VALUE

    async def rate(self, releases: int, clients: int, burst: bool) -> Figures:
        others = asyncio.Barrier(clients) if burst else None

        async def client() -> None:
            for _ in range(releases // clients):
                await self.release(others)

        before = self.cpu_seconds()
        await asyncio.gather(*(client() for _ in range(clients)))
        spent = max(self.cpu_seconds() - before, 1 / TICKS)
        return {"releases per CPU-second": releases // clients * clients / spent}

    async def send_junk(self, body: bytes) -> None:
        while True:
            with (
                suppress(OSError, EOFError),
                closing(await Wire.open(self.address, self.tls)) as wire,
            ):
                while True:
                    await wire.send(kbs.ATTEST_PATH, body, (await self.challenged(wire))[1])

    async def under_flood(self, seconds: float) -> dict[str, int]:
        """How many honest releases succeeded, and how many lost their connection."""
        flood = multiprocessing.get_context("spawn").Process(
            target=_flood_forever, args=(self.address, self.identity), daemon=True
        )
        flood.start()
        while len(os.listdir(f"/proc/{self.pid}/fd")) < FLOODERS // 2 and flood.is_alive():
            await asyncio.sleep(0.1)
        outcomes, end = {"released": 0, "dropped": 0}, time.monotonic() + seconds
        try:
            while time.monotonic() < end:
                try:
                    await self.release()
                    outcomes["released"] += 1
                except (OSError, EOFError):
                    outcomes["dropped"] += 1
        finally:
            flood.kill()
            flood.join()
        return outcomes


def _flood_forever(address: tuple[str, int], identity: BrokerIdentity) -> None:
    async def flood() -> None:
        target = _Broker(0, address, identity, None)
        bodies = [b"{}" if number % 12 else LARGE_JUNK for number in range(FLOODERS)]
        await asyncio.gather(*map(target.send_junk, bodies))

    asyncio.run(flood())


@asynccontextmanager
async def _serving(base: Path) -> AsyncIterator[_Broker]:
    folder = base / "broker"
    identity, kit = init_simulated_broker(folder), simulation_kit(folder)
    TpmFactory.from_json(kit["tpm_factory"]).manufacture(base / "tpm")
    async with open_broker(folder) as broker:
        await broker.set_secret(AGENT, "key", VALUE)
        await broker.allow(grant())
        token = await broker.join_token()
    words = [*ENCLAVE, "broker", "serve", "--dir", folder, "--listen", "127.0.0.1:0"]
    server = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await server.stdout.readline()).decode().split()[-1]
        async with SoftwareTpm(base / "tpm") as tpm:
            keys = endorsement(tpm.tcti)
            with closing(TpmQuoter(tpm.tcti, keys.ak_handle)) as quoter:
                machine = Machine(tpm.tcti, keys, quoter, Platform.from_json(kit["platform"]))
                await machine.enrol(url, token)
                yield _Broker(server.pid, ("127.0.0.1", int(url.split(":")[-1])), identity, machine)
    finally:
        server.terminate()
        await server.wait()


def _signature_microseconds() -> float:
    """One P-256 check: a yardstick, because a busy machine stretches CPU time too."""
    key, scheme = ec.generate_private_key(CURVE), ec.ECDSA(hashes.SHA256())
    public, signature, began = key.public_key(), key.sign(b"", scheme), time.thread_time()
    for _ in range(1000):
        public.verify(signature, b"", scheme)
    return (time.thread_time() - began) * 1000


async def run(
    bench: Bench, *, releases: int = 320, clients: int = 32, close: bool = False, flood: float = 6.0
) -> None:
    """Each round has `releases` from `clients` at once. The flood lasts `flood` seconds."""
    if bench.quick:
        releases, clients, flood = 8, 4, 0.2
    async with _serving(bench.folder) as broker:
        broker.closes = close
        await broker.release()  # the platform's first appraisal
        rate = partial(broker.rate, releases, clients)
        trials = {"trickle": partial(rate, burst=False), "burst": partial(rate, burst=True)}
        await bench.compare(trials, warm_up=False)
        bench.note("one P-256 check, us", "this process", _signature_microseconds())
        bench.note("peak memory, MB", "before the flood", broker.peak_megabytes())
        if flood:
            for outcome, count in (await broker.under_flood(flood)).items():
                bench.note("honest runs in the flood", outcome, count)
            bench.note("peak memory, MB", "after the flood", broker.peak_megabytes())
