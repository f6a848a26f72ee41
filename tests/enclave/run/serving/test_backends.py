"""uvicorn hands over under load, and comes back after a kill, on sim and in a VM."""

import asyncio

import aiohttp
import pytest

from enclave.backends.measuring import read_bundle
from enclave.run.runner import Runner
from enclave.run.serving.service import Service
from tests.agents import probe
from tests.enclave.services.ingress.conftest import BACKENDS, backend, estate
from tests.enclave.services.ingress.estate import PORT, listening
from tests.support import until
from tests.tools import tool

__all__ = ["backend", "estate"]
pytestmark = pytest.mark.slow

API = """
    import asyncio, os, uvicorn

    run = os.urandom(4).hex().encode()

    async def app(scope, receive, send):
        streams = scope["path"] == "/stream"
        headers = [] if streams else [(b"content-length", b"8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": run[:4], "more_body": True})
        await asyncio.sleep(0.2 if streams else 0)
        await send({"type": "http.response.body", "body": run[4:]})

    uvicorn.run(app, port=8000, lifespan="off", log_level="error")
"""
PATIENCE = 300


@pytest.mark.parametrize("backend", BACKENDS[::2], indirect=True)  # test_rollout.py has Gramine
async def test_uvicorn_hands_over_with_no_failed_request(estate, backend):
    bundle, _ = estate.build(
        backend=backend,
        grant={},
        listen=listening(names=["127.0.0.1"]),
        files_in_folder={"requirements.txt": "uvicorn\n"},
    )
    code = read_bundle(bundle).measurement
    order = estate.wait(estate.broker.create_order("triage", measurements=[code]))
    (root := estate.folder / "root.pem").write_text(estate.root)
    curl = [tool("curl"), "-sSf", "-XPOST", "--noproxy", "*", "--cacert", root]
    curl += ["--cert", estate.client_file("ops")]
    ports, earlier, answers, stop = [], [], [], asyncio.Event()

    def start(runner):
        own = {"publish": [f"127.0.0.1:0:{PORT}"], "on_published": ports.extend}
        service = Service(
            runner, order=order.id, args=probe(API), on_replaced=earlier.append, **own
        )
        return service, asyncio.create_task(service.run(bundle))

    async def repeat(ask):
        while not stop.is_set():
            answers.append(await ask(f"https://127.0.0.1:{ports[0].address[1]}/"))
            await asyncio.sleep(0.02)

    async def kept_alive(url):
        return await (await web.post(url, raise_for_status=True)).text()

    async def with_curl(url):
        process = await asyncio.create_subprocess_exec(*curl, url, stdout=asyncio.subprocess.PIPE)
        answer, _ = await process.communicate()
        assert process.returncode == 0
        await asyncio.sleep(0.3)
        return answer.decode()

    where = {"brokers": [estate.url], "home": estate.folder, "backend": backend}
    connector = aiohttp.TCPConnector(ssl=estate.context("ops"))
    async with (
        Runner(**where, **{"vm": estate.vms.options} if backend == "vm" else {}) as runner,
        aiohttp.ClientSession(connector=connector) as web,
    ):
        service, serving = start(runner)
        await until(lambda: service.health() == "serving" or serving.done(), PATIENCE)
        async with asyncio.TaskGroup() as clients:  # one failed request fails the test
            for ask in (kept_alive, with_curl, lambda url: kept_alive(f"{url}stream")):
                clients.create_task(repeat(ask))
            await until(lambda: len(answers) > 20, PATIENCE)
            new = await service.replace(bundle, PATIENCE)
            enough = len(answers) + 20
            await until(lambda: len(answers) > enough, PATIENCE)
            stop.set()
        assert len(set(answers)) == 2
        assert [(report.outcome, report.closed) for report in earlier] == [("interrupted", True)]

        await new.kill()
        assert not (await serving).report.closed
        service, serving = start(runner)
        await until(lambda: service.health() == "serving" or serving.done(), PATIENCE)
        runs = estate.wait(estate.broker.order(order.id)).runs
        assert [run.state for run in runs] == ["running", "never-closed", "closed"]
        serving.cancel()
        await asyncio.wait([serving])
