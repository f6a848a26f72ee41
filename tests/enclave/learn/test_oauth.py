"""With no relay, an OAuth client's secret never goes to the API in place of an access token."""

import asyncio
from contextlib import ExitStack

import pytest

from enclave.bench.lab import Lab
from enclave.bench.program import Job
from enclave.bench.rounds import Failed
from enclave.bench.subject import Subject
from enclave.manifest import load_manifest
from sim.model_api import ModelApi
from tests.enclave.learn.support import HEAD, KEY, learn, write_project

pytestmark = pytest.mark.slow

API, LOGIN = "api.example.test", "login.example.test"
MANIFEST = f"""{HEAD}host_args = true
[[network]]
host = "{API}"
ca = "api.pem"
[[network]]
host = "{LOGIN}"
ca = "login.pem"
[[secrets]]
name = "client"
env = "CLIENT_SECRET"
[secrets.relay]
kind = "oauth2"
host = "{API}"
token_url = "https://{LOGIN}/token"
client_id = "learner"
allow = ["GET /orders"]
"""
AGENT = f"""
    import os, sys, urllib.error, urllib.request
    def is_answered(url, *more):
        try:
            return bool(urllib.request.urlopen(urllib.request.Request(url, *more)))
        except OSError as error:
            return isinstance(error, urllib.error.HTTPError)
    for way in sys.argv[1:]:
        token = os.environ["CLIENT_SECRET"]
        if way == "ask":
            is_answered("https://{LOGIN}/token", b"client_secret=" + token.encode())
            token = "access"
        bearer = {{"Authorization": "Bearer " + token}}
        print(way, is_answered("https://{API}/orders", None, bearer))
"""
SECRETS, WHY = {"client": KEY.encode()}, f"has not asked {LOGIN} for an access token"


@pytest.fixture
async def servers(tmp_path):
    """The routes to both, and the API, which counts each request as refused."""
    async with ModelApi("other", API) as api, ModelApi("other", LOGIN) as login:
        files = {"enclave.toml": MANIFEST, "api.pem": api.ca_pem, "login.pem": login.ca_pem}
        write_project(tmp_path, AGENT, files)
        yield [f"{API}:443:127.0.0.1:{api.port}", f"{LOGIN}:443:127.0.0.1:{login.port}"], api


async def test_learn_opens_the_api_only_to_an_agent_that_asks_for_a_token(tmp_path, servers):
    routes, api = servers
    run = await learn(tmp_path, secrets=SECRETS, connect_to=routes, args=["skip", "ask"])
    assert (run.seen.failure, run.output, api.refused) == ("", "skip False\nask True\n", 1)
    assert WHY in run.seen.unreached[API, 443]


async def test_bench_spends_no_extra_run_if_the_apis_own_host_gives_the_tokens(tmp_path, servers):
    manifest = tmp_path / "enclave.toml"
    manifest.write_text(MANIFEST.replace(f"https://{LOGIN}", f"https://{API}"))
    with ExitStack() as held:
        lab = Lab(Subject(load_manifest(tmp_path), SECRETS), None, held)
        lab.run = lambda *_: pytest.fail("the agent was run")
        assert lab._bearer_risk is None


async def test_bench_gives_a_peer_the_secret_only_if_the_agent_asks_for_a_token(tmp_path, servers):
    def bench():
        subject = Subject(load_manifest(tmp_path), SECRETS, connect_to=routes)
        with ExitStack() as held:
            lab, subject.args = Lab(subject, None, held), ["skip"]
            with pytest.raises(Failed, match=WHY):
                lab.run("native", Job(subject.args))
            assert api.refused == 0
            del lab._bearer_risk, lab._launchers["native"]  # a second lab would take seconds
            subject.args = ["ask"]
            assert lab.run("native", Job(subject.args)).stdout == b"ask True\n"

    routes, api = servers
    await asyncio.to_thread(bench)
