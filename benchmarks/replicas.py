"""Does a long audit log slow releases? `python -m benchmarks.replicas`

Two brokers differ only in the length of their logs. In each round one of them renews all of its
leases, evenly over the period, while a client times whole releases. Rounds go short, long, long,
short, so that a drift of the machine cancels. Evidence is a simulated SGX quote, with no TPM.
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import aiohttp

from attest.broker import open_broker
from attest.wire import jwe, kbs
from enclave.host.simulation import init_simulated_broker, simulation_kit
from sim.sgx.platform import Platform
from tests.attest.broker.harness import (
    AGENT,
    HELLO,
    MEASUREMENT,
    VALUE,
    Guest,
    Machine,
    Wire,
    grant,
    pinned,
)
from tests.attest.broker.replicas.support import replica
from tests.attest.relay.support import Stage, staged
from tests.postgres import Cluster

RECORDS_AT_ONCE = 10_000
RELEASE_EVERY = 0.2
REPLICAS = 3


class Subject:
    """A broker under measurement, with the guests that hold its leases."""

    def __init__(self, owner, addresses, machine):
        self.owner, self._addresses, self._machine = owner, addresses, machine
        self._tls, self._turn = pinned(owner.identity), 0
        self.guests, self.releases, self.renewals = [], [], []

    def new_guest(self):
        return Guest(None, self.owner.identity, self._machine)

    async def exchange(self, guest, *, release):
        """On one new connection, as a real guest does it. Return the seconds that it took."""
        began, self._turn = time.perf_counter(), self._turn + 1
        address = self._addresses[self._turn % len(self._addresses)]
        with closing(await Wire.open(address, self._tls)) as wire:
            _, headers, reply = await wire.send(kbs.AUTH_PATH, HELLO)
            guest.nonce = reply["nonce"]
            cookie = {"Cookie": headers["set-cookie"].partition(";")[0]}
            status, _, reply = await wire.send(kbs.ATTEST_PATH, guest.evidence(tpm=False), cookie)
            assert status == 200, reply
            guest.accept(reply)
            if release:
                _, _, sealed = await wire.send(kbs.secret_path(AGENT, "key"), None, cookie)
                assert jwe.decrypt(sealed, guest.key) == VALUE
        return time.perf_counter() - began

    async def gain_leases(self, count):
        self.guests = [self.new_guest() for _ in range(count)]
        for first in range(0, count, 8):
            some = self.guests[first : first + 8]
            await asyncio.gather(*(self.exchange(guest, release=False) for guest in some))

    async def hold(self, period):
        async def renew(number, guest):
            await asyncio.sleep(period * number / len(self.guests))
            self.renewals.append(await self.exchange(guest, release=False))

        renewing = asyncio.gather(*(renew(*each) for each in enumerate(self.guests)))
        while not renewing.done():
            self.releases.append(await self.exchange(self.new_guest(), release=True))
            await asyncio.sleep(RELEASE_EVERY)
        await renewing

    async def figures(self):
        live = {lease.id for lease in await self.owner.leases() if lease.state == "live"}
        return {
            "audit_records": (await self.owner.audit_head())[1],
            "leases_held": sum(guest.lease["id"] in live for guest in self.guests),
            "release_ms": percentiles(self.releases),
            "renewal_ms": percentiles(self.renewals),
        }


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"p50": round(cuts[49] * 1e3, 1), "p95": round(cuts[94] * 1e3, 1), "n": len(seconds)}


async def make_folder(folder, records):
    """The records are a real chain, and of a real release's size."""
    init_simulated_broker(folder)
    about = {"peer": "127.0.0.1", "job": None, "measurement": MEASUREMENT, "host": "node-1"}

    def fill(db, count):
        for _ in range(count):
            details = about | {"lease": os.urandom(16).hex(), "policy": 2, "secrets": {"key": 1}}
            broker.core.record(db, f"agent:{AGENT}", "release", details)

    async with open_broker(folder) as broker:
        await broker.set_secret(AGENT, "key", VALUE)
        await broker.allow(grant(tpm=False, lifetime=900.0))  # it idles in the other's rounds
        for done in range(0, records, RECORDS_AT_ONCE):
            count = min(RECORDS_AT_ONCE, records - done)
            await broker.core.store.write(lambda db, count=count: fill(db, count))


async def compare(folders, replicas, arguments):
    async with AsyncExitStack() as stack:
        enter, subjects = stack.enter_async_context, []
        for folder in folders:
            servers = [await enter(replica({}, "--dir", str(folder))) for _ in range(replicas)]
            machine = Machine(*[None] * 3, Platform.from_json(simulation_kit(folder)["platform"]))
            owner = await enter(open_broker(folder))
            subjects.append(Subject(owner, [server.address for server in servers], machine))
            await subjects[-1].gain_leases(arguments.leases)
        short, long = subjects
        for subject in (short, long, long, short):
            await subject.hold(arguments.period)
        ratio = statistics.median(long.releases) / statistics.median(short.releases)
        logs = {"short_log": await short.figures(), "long_log": await long.figures()}
        return {"replicas": replicas, "release_ratio": round(ratio, 2), **logs}


async def revocation(folder, streams):
    """From before the owner's call until the last stream is cut. Each has a lease of its own."""
    async with staged(folder) as first, AsyncExitStack() as stack:
        first.upstream.reply = first.upstream.stream
        relays = [first, *(Stage(folder, first.upstream) for _ in range(REPLICAS - 1))]
        for relay in relays[1:]:
            stack.push_async_callback(relay.stop)
            await relay.start()
        replies = []
        for number in range(streams):
            await (relay := relays[number % REPLICAS]).lease()
            replies.append(await stack.enter_async_context(relay.request()))
        assert all(reply.status == 200 and not reply.content.exception() for reply in replies)
        began = time.perf_counter()
        await first.broker.revoke("measurement", MEASUREMENT)
        for reply in replies:
            with suppress(aiohttp.ClientPayloadError):
                await reply.read()
        return {"streams": streams, "all_cut_ms": round((time.perf_counter() - began) * 1e3)}


async def measure(arguments):
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        base, figures = Path(scratch), {}
        for name, records in {"short": 0, "long": arguments.records}.items():
            await make_folder(base / name, records)
        for store, replicas in {"sqlite": 1, "postgres": REPLICAS}.items():
            copies = {"short": "short", "long": "long", "relays": "short"}
            folders = [
                shutil.copytree(base / of, base / store / name) for name, of in copies.items()
            ]
            if store == "postgres":
                folders = list(map(cluster.adopt, folders))
            figures[store] = await compare(folders[:2], replicas, arguments)
            figures[store]["revocation"] = await revocation(folders[2], arguments.streams)
        return figures | {"load_average": round(os.getloadavg()[0], 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=2000)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the long log")
    parser.add_argument("--period", type=float, default=60.0, help="seconds between renewals")
    parser.add_argument("--streams", type=int, default=60, help="open at the revocation; up to 300")
    print(json.dumps(asyncio.run(measure(parser.parse_args())), indent=2))
