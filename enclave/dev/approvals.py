"""Approvals under `--dev`, where each runner has a broker of its own, in memory.

A broker whose policy has `approve` opens an admin listener on loopback, and leaves its address
and a credential in the private state folder. `enclave broker approve --dev` finds them there.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import cast

import msgspec

from attest.base.files import read_limited, write_whole
from attest.broker import Broker, serve
from attest.broker.admin import Admin
from attest.broker.admin.access import AdminCredential
from attest.broker.remote import remote_admin
from attest.broker.store.approvals import Approval
from attest.errors import BadInput, Unavailable
from enclave.base.home import make_private

_LOOPBACK = ("127.0.0.1", 0)
_POLL_SECONDS = 0.2
_MAX_FILE_BYTES = 64 * 1024


class _Address(msgspec.Struct):
    url: str
    credential: AdminCredential


@asynccontextmanager
async def taking_answers(broker: Broker, folder: Path) -> AsyncIterator[None]:
    """Let the developer answer this broker's waiting calls, and say when one waits."""
    for left in make_private(folder).glob("[0-9]*"):  # a broker is killed, so it cannot tidy up
        if not os.path.exists(f"/proc/{left.name}"):
            left.unlink(missing_ok=True)
    async with serve(broker, _LOOPBACK, _LOOPBACK) as server:
        address = _Address(server.admin_url or "", await broker.add_credential("developer"))
        write_whole(folder / str(os.getpid()), msgspec.json.encode(address), 0o600)
        telling = asyncio.create_task(_tell_developer(broker))
        try:
            yield
        finally:
            telling.cancel()


async def _tell_developer(broker: Broker) -> None:
    told: set[str] = set()
    while True:
        waiting = await broker.approvals()
        for each in waiting:
            if each.id not in told:
                with suppress(OSError):
                    print(
                        f"enclave: a call to {each.host} waits for your approval. Read it with "
                        f"`enclave broker approvals --dev {each.id}`.",
                        file=sys.stderr,
                        flush=True,
                    )
        told = {each.id for each in waiting}
        await asyncio.sleep(_POLL_SECONDS)


async def running_brokers(folder: Path) -> Admin:
    """This machine's development brokers as one, for the methods on approvals."""
    waiting: dict[str, tuple[Approval, Admin]] = {}
    for file in sorted(folder.glob("[0-9]*")):
        with suppress(BadInput, Unavailable, msgspec.MsgspecError):  # its run has ended
            text = read_limited(file, _MAX_FILE_BYTES, "a development broker's address")
            address = msgspec.json.decode(text, type=_Address)
            admin = remote_admin(address.url, address.credential)
            waiting |= {each.id: (each, admin) for each in await admin.approvals()}
    return cast(Admin, _Brokers(waiting))


class _Brokers:
    def __init__(self, waiting: dict[str, tuple[Approval, Admin]]) -> None:
        self._waiting = waiting

    async def approvals(self) -> list[Approval]:
        return [approval for approval, _ in self._waiting.values()]

    async def held_request(self, approval: str) -> object:
        return await self._broker_of(approval).held_request(approval)

    async def approve(self, approval: str, reason: str) -> Approval:
        return await self._broker_of(approval).approve(approval, reason)

    async def deny(self, approval: str, reason: str) -> Approval:
        return await self._broker_of(approval).deny(approval, reason)

    def _broker_of(self, approval: str) -> Admin:
        if found := self._waiting.get(approval.strip().lower()):
            return found[1]
        raise BadInput("No such call is waiting.", "See `enclave broker approvals --dev`.")
