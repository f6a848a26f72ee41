"""The admin listener's routes. Each needs a named credential."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from attest.broker.admin import Admin
from attest.broker.admin.base import OPERATIONS, shapes
from attest.broker.core import digest
from attest.broker.http.handling import Call, Route
from attest.broker.service import Broker
from attest.errors import BadInput, Refused
from attest.evidence.messages import ADMIN_PATH, decode

MAX_ADMIN_BYTES = 12 * 1024 * 1024  # a collateral archive, in base64


class AdminRoutes:
    def __init__(self, broker: Broker, metrics: Callable[[], Awaitable[str]]) -> None:
        self._broker, self._metrics_text = broker, metrics
        self.table = {
            ("POST", f"{ADMIN_PATH}/"): Route("admin", self._operate, MAX_ADMIN_BYTES),
            ("GET", "/metrics"): Route("metrics", self._metrics),
        }

    async def _operate(self, call: Call) -> object:
        core = self._broker.core
        actor, read_only = await self._authenticate(call)
        if (operation := OPERATIONS.get(call.rest)) is None:
            raise BadInput("This broker has no such operation.", "Use the same release on both.")
        if operation.changes and read_only:
            refusal = Refused("read-only", "This credential is read-only.")
            details = {"peer": call.caller.peer, "operation": call.rest}
            await core.store.write(lambda db: core.record(db, actor, "admin", details, refusal))
            raise refusal
        arguments = decode(await call.read(), shapes(call.rest)[0])
        return await operation.method(Admin(core, actor), **msgspec.structs.asdict(arguments))

    async def _metrics(self, call: Call) -> web.Response:
        await self._authenticate(call)
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        text = await self._metrics_text()
        return web.Response(body=text.encode(), headers={"Content-Type": content_type})

    async def _authenticate(self, call: Call) -> tuple[str, bool]:
        row = await self._broker.core.store.read(
            lambda db: db.one(
                "SELECT name, read_only FROM credentials WHERE digest = ?",
                digest(call.caller.bearer),
            )
        )
        if row is None:
            refusal = Refused(
                "bad-credential",
                "The admin credential is missing, unknown or removed.",
                "Make one on the broker's machine with `enclave broker credential add`.",
            )
            await self._broker.strangers.write("admin", call.caller.peer, refusal)
            raise refusal
        return f"credential:{row[0]}", bool(row[1])
