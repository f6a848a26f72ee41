"""Admin work on a broker that is on another machine."""

import inspect
from collections.abc import Awaitable, Callable
from typing import cast

from attest.broker.admin import Admin
from attest.broker.admin.access import AdminCredential
from attest.broker.admin.base import OPERATIONS, shapes
from attest.client import connection
from attest.evidence.messages import ADMIN_PATH


def remote_admin(url: str, credential: AdminCredential) -> Admin:
    """The methods of an open broker, called through its admin listener."""
    return cast(Admin, _Remote(connection.broker_url(url).origin, credential))


class _Remote:
    def __init__(self, url: str, credential: AdminCredential) -> None:
        self._url, self._credential = url, credential

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        if name not in OPERATIONS:
            raise AttributeError(f"{name} works only on the broker's own machine")

        async def call(*positional: object, **named: object) -> object:
            signature = inspect.signature(OPERATIONS[name].method)
            arguments = signature.bind(None, *positional, **named).arguments
            del arguments["self"]
            path, credential = f"{ADMIN_PATH}/{name}", self._credential
            return await connection.call(
                self._url, credential.identity, path, arguments, shapes(name)[1], credential.token
            )

        return call
