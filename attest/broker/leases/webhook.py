"""Announces each call that waits for approval to the owner's webhook, by its id alone."""

import asyncio
import re
import ssl

import msgspec

from attest.base.net import requests
from attest.base.net.urls import Url, parse_url
from attest.base.serving import log
from attest.broker.core import Core
from attest.broker.store.approvals import announce_again, unannounced
from attest.broker.store.schema import Queries
from attest.errors import BadInput

LABEL = "approval-webhook"
TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = 15.0  # until it answers, or the call waits no longer
_MAX_REPLY_BYTES = 64 * 1024


class Webhook(msgspec.Struct, frozen=True):
    """Its URL is often a credential, so it is kept encrypted and never shown."""

    url: str
    ca: str | None = None  # PEM; trusted in place of the system's roots

    def __repr__(self) -> str:
        return "Webhook(...)"

    def address(self) -> tuple[Url, str]:
        """Its server, and the target to ask that for. Raises BadInput."""
        typed, mark, query = self.url.strip().partition("?")
        remedy = "Write it as https://HOST/PATH."
        server = parse_url(typed, "The webhook", remedy, schemes=("https", "http"), with_path=True)
        if server.scheme == "http" and not server.is_loopback:
            raise BadInput("The webhook must begin with https://, unless it is on loopback.")
        if not re.fullmatch('[!-"$-~]{1,4096}', target := f"{server.path or '/'}{mark}{query}"):
            raise BadInput("The webhook's path or query needs escapes, or is too long.", remedy)
        return server, target

    def tls(self) -> ssl.SSLContext:
        """Not create_default_context, which would honour SSLKEYLOGFILE. Raises BadInput."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca:
                context.load_verify_locations(cadata=self.ca)
            else:
                context.load_default_certs()
        except (ssl.SSLError, TypeError, ValueError):
            raise BadInput("The webhook's CA is no certificate.", "Give it in PEM.") from None
        return context


def stored_webhook(core: Core, db: Queries) -> Webhook | None:
    """The owner's webhook, if there is one."""
    if not core.master.has(db, LABEL):
        return None
    return msgspec.json.decode(core.master.get(db, LABEL), type=Webhook)


async def announce_waiting(core: Core) -> None:
    """`serve` calls this. Whichever replica comes first makes each try."""

    def claim(db: Queries) -> list[str]:
        due = [each.id for each in unannounced(db, core.clock())]
        for approval in due:
            announce_again(db, approval, core.clock() + RETRY_SECONDS)
        return due

    def wanted(db: Queries) -> Webhook | None:
        return stored_webhook(core, db) if unannounced(db, core.clock()) else None

    if webhook := await core.store.read(wanted):
        tls, due = webhook.tls(), await core.store.write(claim)
        await asyncio.gather(*(_announce(core, webhook, tls, each) for each in due))


async def _announce(core: Core, webhook: Webhook, tls: ssl.SSLContext, approval: str) -> None:
    server, target = webhook.address()
    try:
        reply = await requests.request(
            "POST",
            server,
            target,
            tls=tls,
            limit=_MAX_REPLY_BYTES,
            timeout=TIMEOUT_SECONDS,
            body=msgspec.json.encode({"id": approval}),
            headers={"Content-Type": "application/json"},
            proxy=core.proxy,
        )
        if reply.status // 100 != 2:
            raise requests.RequestFailed(f"it answered {reply.status}")
    except requests.RequestFailed as why:
        log.warning("Cannot announce approval %s to %s: %s.", approval, server.origin, why)
    else:
        await core.store.write(lambda db: announce_again(db, approval, None))
