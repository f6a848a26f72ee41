"""Replicas as processes, and a wire to their database that a test can cut."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from attest.broker.admin.auditor import AuditTrail
from attest.broker.store.location import URL_FILE
from tests.attest.broker.harness import Wire, pinned
from tests.postgres import name_database

LOOPBACK = ("127.0.0.1", 0)


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


def supplied(folder):
    """All that a replica is given."""
    return {
        "ENCLAVE_STORE_URL": (folder / URL_FILE).read_text(),
        "ENCLAVE_MASTER_KEY": (folder / "master.key").read_text(),
    }


@asynccontextmanager
async def replica(env, *options):
    """`enclave broker serve`, with `url`, `admin_url` and `address` added to the process."""
    words = ["broker", "serve", "--json", "--listen", "0", "--admin-listen", "0", *options]
    env = os.environ | {"ENCLAVE_HOME": "/proc/nowhere"} | env
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "enclave", *words, env=env, stdout=asyncio.subprocess.PIPE
    )
    try:
        said = json.loads(await process.stdout.readuntil(b"\n}\n"))
        assert said["ok"], said
        process.url, process.admin_url = said["url"], said["admin_url"]
        process.address = address_of(process.url)
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def status_of(address, identity, path):
    wire = await Wire.open(address, pinned(identity))
    try:
        return (await wire.send(path))[0]
    finally:
        wire.close()


async def verified_records(broker):
    return [entry.fields async for entry in (await AuditTrail.open(broker)).entries()]


class Tap:
    """Stands between a folder's broker and its database."""

    def __init__(self, folder):
        self._folder, self._url = folder, (folder / URL_FILE).read_text()
        self.silent = False
        self.flowing = asyncio.Event()  # while it is clear, requests are delayed and not lost
        self.flowing.set()
        self.lose_reply_to_commit_after = None  # some bytes of the transaction
        self.lost = 0
        self._tasks = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, *LOOPBACK)
        ours, theirs = self._server.sockets[0].getsockname()[1], address_of(self._url)[1]
        name_database(self._folder, self._url.replace(f":{theirs}/", f":{ours}/"))
        return self

    async def __aexit__(self, *_):
        name_database(self._folder, self._url)
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _carry(self, from_broker, to_broker):
        from_database, to_database = await asyncio.open_connection(*address_of(self._url))
        seen = committing = False

        async def up():
            nonlocal seen, committing
            while data := await from_broker.read(65536):
                await self.flowing.wait()
                trigger = self.lose_reply_to_commit_after
                seen = trigger and (seen or trigger in data)
                if seen and b"; COMMIT" in data:
                    committing, self.lose_reply_to_commit_after = True, None
                if not self.silent:
                    to_database.write(data)

        async def down():
            while (data := await from_database.read(65536)) and not committing:
                to_broker.write(data)
            self.lost += committing

        async def pump(direction):
            try:
                with suppress(OSError):
                    await direction()
            finally:
                to_broker.close()
                to_database.close()

        self._tasks += [asyncio.create_task(pump(direction)) for direction in (up, down)]
