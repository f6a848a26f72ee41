"""Both ends of admin work on a broker that is on another machine."""

import inspect
from collections.abc import Awaitable, Callable
from typing import cast

import msgspec

from attest.broker.admin import Admin
from attest.broker.admin.access import AdminCredential
from attest.broker.admin.base import OPERATIONS, shapes
from attest.broker.core import Core
from attest.broker.leases.holders import Caller
from attest.broker.store.access import CredentialStatus, find_credential
from attest.client import connection
from attest.errors import BadInput, Refused
from attest.evidence.messages import ADMIN_PATH, decode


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


async def authenticate_admin(core: Core, caller: Caller) -> CredentialStatus:
    """The caller's credential, or else an audited refusal."""
    async with core.refusals.auditing("admin", caller.peer):
        if found := await core.store.read(lambda db: find_credential(db, caller.bearer)):
            return found
        raise Refused(
            "bad-credential",
            "The admin credential is missing, unknown or removed.",
            "Make one on the broker's machine with `enclave broker credential add`.",
        )


async def perform(
    core: Core, caller: Caller, name: str, read: Callable[[], Awaitable[bytes]]
) -> object:
    """Run the operation `name`. Its arguments are not read until the caller is allowed to."""
    credential = await authenticate_admin(core, caller)
    actor = f"credential:{credential.name}"
    if (operation := OPERATIONS.get(name)) is None:
        raise BadInput("This broker has no such operation.", "Use the same release on both.")
    if operation.changes and credential.read_only:
        refusal = Refused("read-only", "This credential is read-only.")
        details = {"peer": caller.peer, "operation": name}
        await core.store.write(lambda db: core.record(db, actor, "admin", details, refusal))
        raise refusal
    arguments = decode(await read(), shapes(name)[0])
    return await operation.method(Admin(core, actor), **msgspec.structs.asdict(arguments))
