"""What a guest tries again, because it says nothing of the lease."""

import asyncio

import pytest

from attest.broker.attestation.challenges import Challenge
from attest.broker.leases.holders import Holders
from attest.errors import Refused, Unavailable

pytestmark = pytest.mark.slow


def fail_once(monkeypatch, owner, name, failure):
    honest, failed = getattr(owner, name), asyncio.Event()

    def fail(*_):
        monkeypatch.setattr(owner, name, honest)
        failed.set()
        raise failure

    monkeypatch.setattr(owner, name, fail)
    return failed


async def test_a_renewal_whose_challenge_went_stale(scene, monkeypatch):
    await scene.amend_grant(renew=1.0)
    run = await scene.start("""
        import time
        print("up", flush=True)
        while open("/run/secrets/pem").read() != "the new one":
            time.sleep(0.02)
    """)
    stale = Refused("nonce-expired", "It was held up.")
    await fail_once(monkeypatch, Challenge, "require_unused", stale).wait()
    await scene.broker.set_secret("probe", "pem", b"the new one")
    assert (await run).exit_code == 0


async def test_a_request_for_a_token_that_meets_an_outage(scene, monkeypatch):
    await scene.amend_grant(audiences=("billing",))
    failed = fail_once(monkeypatch, Holders, "token", Unavailable("The store failed."))
    result = await scene.run("import enclave_agent; assert enclave_agent.token('billing')")
    assert (failed.is_set(), result.exit_code) == (True, 0)
