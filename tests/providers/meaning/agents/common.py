"""What the agents share. Each checks its own answers, and prints only what went wrong."""

import os
from concurrent.futures import ThreadPoolExecutor

URL = f"https://{os.environ['RELAYED_HOSTS']}"
TOKEN = os.environ["LEASE_TOKEN"]
SAID = [{"role": "user", "content": "Hi."}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def refusal(call, *words, **options):
    try:
        call(*words, **options)
    except Exception as error:  # noqa: BLE001 (each SDK has its own)
        return str(error)
    return ""


def overspend(call):
    """Eight calls at once, each with a cap of 20,000 tokens, of which the budget pays for three."""
    with ThreadPoolExecutor(8) as pool:
        refusals = [each for each in pool.map(lambda _: refusal(call, 20_000), range(8)) if each]
    assert len(refusals) == 5, refusals
    assert all("Calls in progress have reserved" in each for each in refusals), refusals
