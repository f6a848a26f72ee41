"""Large libraries look about as they start. None of that may be reported as a denial."""

import shutil
import textwrap

import pytest

import enclave
from sim.model_api import ModelApi
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.backends.gramine.test_real_packages import RUNS_A_SCRIPT
from tests.enclave.builder.test_real_packages import AGENTS, PACKAGES
from tests.support import REPOSITORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "backend", ["sim", pytest.param("gramine-direct", marks=needs_gramine)]
    ),
]

CLIENTS = """
import aiohttp, anthropic, httpx, openai, psycopg, requests, truststore
for client in openai.OpenAI(api_key="k"), anthropic.Anthropic(api_key="k"):
    client.default_headers  # for which each asks what platform this is
requests.Session().prepare_request(requests.Request("GET", "https://a.test"))  # looks for .netrc
httpx.Client()
print("done")
"""


async def test_the_packages_make_no_noise(backend, tmp_path):
    files = {name: textwrap.dedent(code) for name, code in AGENTS.items()}
    files |= {"requirements.txt": "\n".join(PACKAGES.split()), "clients.py": CLIENTS}
    manifest = write_agent(tmp_path / "a", RUNS_A_SCRIPT, files_in_folder=files)
    built = await enclave.build(manifest, tmp_path / "b", dev=True, gramine=backend != "sim")
    async with enclave.Runner(dev=True, backend=backend) as runner:
        for script in ("clients.py", "computes.py", "client.py"):
            result = await runner.run(built.path, args=[script])
            assert result.stdout, result
            assert result.report.denials == ()


async def test_nor_does_the_example(backend, tmp_path):
    example = REPOSITORY / "manifests" / "claims-triage"
    folder = shutil.copytree(example, tmp_path / "a", ignore=shutil.ignore_patterns("out"))
    manifest, rule = folder / "enclave.toml", "[[network]]\n"
    async with ModelApi("sk-test") as api:
        (folder / "stand-in.pem").write_text(api.ca_pem)
        manifest.write_text(manifest.read_text().replace(rule, f'{rule}ca = "stand-in.pem"\n'))
        built = await enclave.build(manifest, tmp_path / "b", dev=True, gramine=backend != "sim")
        reroute = [f"api.openai.com:443:127.0.0.1:{api.port}"]
        async with enclave.Runner(dev=True, backend=backend, connect_to=reroute) as runner:
            given = {"mounts": {"/out": tmp_path / "out"}, "secrets": {"model-key": "sk-test"}}
            result = await runner.run(built.path, **given)
    assert (result.exit_code, result.report.denials) == (0, ())
