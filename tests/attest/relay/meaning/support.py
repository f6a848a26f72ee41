import json

from attest.relay.meaning.purchase import needs_body, read_purchase
from attest.relay.meaning.terms import Terms
from attest.relay.screening import Screened
from tests.attest.relay.meaning.providers import Provider
from tests.support import until

CHAT = "/v1/chat/completions"
SAID = [{"role": "user", "content": "Hi."}]
ASK = {"model": "small", "messages": SAID, "max_tokens": 100}
METERED = Terms(metered=True, models=frozenset(["small"]))
AS_JSON = [("Content-Type", "application/json")]


def screened(target, method="POST", headers=AS_JSON, websocket=False):
    path, mark, query = target.partition("?")
    return Screened("api.model.test", 443, method, path, mark + query, headers, None, websocket)


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def bought(target, body, terms=METERED, **request):
    """What the relay makes of a call, by the steps that it takes."""
    request = screened(target, **request)
    purchase = read_purchase(terms, request, encoded(body) if needs_body(terms, request) else b"")
    purchase.require_allowed(terms)
    return purchase


async def metering(stage, **keys):
    """Put the stage's key under a rule with these keys, in front of a provider."""
    stage.upstream.reply = provider = Provider()
    await stage.allow(allow=("* /**",), **keys)
    return provider


async def budget_of(stage, calls=1):
    """Once this many admitted calls have been settled."""
    await stage.ended(calls)
    [budget] = await stage.broker.budgets()
    return budget


async def waiting(broker, count=1):
    async def enough():
        return len(found := await broker.approvals()) >= count and found

    return await until(enough)
