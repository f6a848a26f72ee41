import base64

from tests.attest.broker.harness import AGENT, grant
from tests.attest.relay.support import token_of


async def hold(stage, **secrets):
    """Relay each secret, given as its value and its rule. Returns their placeholders."""
    for name, (value, _) in secrets.items():
        await stage.broker.set_secret(AGENT, name, value.encode())
    rules = {name: rule for name, (_, rule) in secrets.items()}
    await stage.broker.allow(grant(tpm=False, secrets=tuple(rules), relay=rules))
    stage.holder = await stage.guest(secrets=list(rules))
    return [await token_of(stage.holder, name) for name in rules]


def basic(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}
