"""The admin listener's routes. Each needs a named credential."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from attest.broker.admin.dispatch import authenticate_admin, perform
from attest.broker.core import Core
from attest.broker.http.handling import Call, Route, Routes
from attest.evidence.messages import ADMIN_PATH

MAX_ADMIN_BYTES = 12 * 1024 * 1024  # a collateral archive, in base64


def admin_routes(core: Core, metrics_text: Callable[[], Awaitable[str]]) -> Routes:
    """One route for every admin operation, and one for Prometheus."""

    async def operate(call: Call) -> object:
        return await perform(core, call.caller, call.rest, call.read)

    async def metrics(call: Call) -> web.Response:
        await authenticate_admin(core, call.caller)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=(await metrics_text()).encode(), headers=headers)

    return {
        ("POST", f"{ADMIN_PATH}/"): Route("admin", operate, MAX_ADMIN_BYTES),
        ("GET", "/metrics"): Route("metrics", metrics),
    }
