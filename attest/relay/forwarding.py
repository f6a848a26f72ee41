"""Sends an admitted call upstream with its real credentials, and passes the response back."""

from collections.abc import AsyncIterator, Sequence

import aiohttp
from aiohttp import web

from attest.errors import Refused
from attest.relay.active import ActiveCall
from attest.relay.admission import Admitted, Observer
from attest.relay.credentials.kind import Context
from attest.relay.refusals import as_refusal
from attest.relay.scrubbing import Scrubber
from attest.relay.upstream import Upstreams


async def forward(
    active: ActiveCall, admitted: Sequence[Admitted], upstreams: Upstreams
) -> web.StreamResponse:
    """`admitted` has an item for each of the call's secrets."""
    rule, observers = admitted[0].rule, [each.observer for each in admitted]
    if any((each.rule.ca, each.rule.private) != (rule.ca, rule.private) for each in admitted):
        raise Refused(
            "rules-differ",
            "The rules of this call's secrets do not trust the same server.",
            "The owner can give them the same `ca` and `private`.",
        )
    request, scrub, versions = active.screened, dict[str, str](), []
    for use, each in zip(active.uses, admitted, strict=True):
        name, version, secret = await use.entry.read_secret()
        context = Context(each.rule, name, secret, active.body)
        request, values = await use.call.credential.authorise(request, context)
        scrub |= values
        versions.append(version)
    # A body that is all here is paid for, and can leave in one write with the head.
    body = await active.body.whole() if active.body.has_arrived else _upload(active)
    if isinstance(body, bytes):
        await active.pay(len(body))
        request = request._replace(length=len(body))
    await active.wait_for_check()

    def on_sending() -> None:  # a call that never gets this far is refunded
        for use, version in zip(active.uses, versions, strict=True):
            use.call.version = version
        active.count(sent=len(body) if isinstance(body, bytes) else 0)

    async with await upstreams.send(rule, request, body, on_sending) as reply:
        return await _pass_back(active, reply, Scrubber(scrub), observers)


async def _upload(active: ActiveCall) -> AsyncIterator[bytes]:
    try:
        async for data in active.body.pieces():
            await active.pay(len(data))
            await active.wait_for_check()
            active.count(sent=len(data))
            yield data
    except Exception as error:  # this runs in a task of the HTTP client's
        active.cut(as_refusal(error))
        raise


async def _pass_back(
    active: ActiveCall,
    reply: aiohttp.ClientResponse,
    scrubber: Scrubber,
    observers: Sequence[Observer],
) -> web.StreamResponse:
    def clean(data: bytes, last: bool) -> bytes:
        data = scrubber.feed(data, last=last)
        for observer in observers:
            data = observer.on_data(data, last=last)
        return data

    content = reply.content
    for use in active.uses:
        use.call.status = reply.status
    headers = scrubber.headers(reply.status, [*reply.headers.items()])
    for observer in observers:
        observer.on_response(reply.status, headers)
    if not content.at_eof():
        await active.pay(reply.content_length or 0)
    await active.wait_for_check()
    # Both have the standard reason phrase: the upstream's could quote the key.
    if content.is_eof() and not content.at_eof() and reply.content_length:
        active.count(received=reply.content_length)
        body = clean(content.read_nowait(), True)
        return web.Response(status=reply.status, headers=headers, body=body)  # in one write
    response = active.response = web.StreamResponse(status=reply.status, headers=headers)
    await response.prepare(active.request)
    ended = False
    while not ended:
        data = await content.readany()
        await active.pay(len(data))
        active.count(received=len(data))
        await active.wait_for_check()
        if data := clean(data, ended := content.at_eof()):
            await response.write(data)
    await response.write_eof()
    return response
