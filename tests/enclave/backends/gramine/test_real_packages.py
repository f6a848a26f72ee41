"""The example, and large, native and introspective packages, under real Gramine."""

import asyncio
import shutil
import textwrap

import pytest

import enclave
from sim.model_api import ModelApi
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.builder.test_real_packages import AGENTS, INTROSPECTED, PACKAGES
from tests.support import REPOSITORY

pytestmark = [pytest.mark.slow, needs_gramine]

RUNS_A_SCRIPT = "import runpy, sys\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0], None, '__main__')"
READS_EVERY_FILE = """
import os, site
for top in '/app', '/etc', *site.getsitepackages():
    for folder, _, names in os.walk(top):
        for path in (f'{folder}/{name}' for name in names):
            with open(path, 'rb') as file:
                assert len(file.read()) == os.path.getsize(path)
print('all there')
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    files = {name: textwrap.dedent(code) for name, code in AGENTS.items()}
    files |= {"requirements.txt": "\n".join(PACKAGES.split()), "reads.py": READS_EVERY_FILE}
    manifest = write_agent(folder / "a", RUNS_A_SCRIPT, files_in_folder=files)
    built = asyncio.run(enclave.build(manifest, folder / "b", dev=True, gramine=True))

    async def run(*args):
        async with enclave.Runner(dev=True, backend="gramine-direct") as runner:
            result = await runner.run(built.path, args=args)
        return result.stdout.decode(), result.stderr.decode() + result.report.gramine_log

    return run


@pytest.mark.parametrize(("module", "attribute"), INTROSPECTED)
async def test_sources_resources_metadata_and_listings(run, module, attribute):
    stdout, stderr = await run("introspects.py", module, attribute)
    assert stdout[:1].isdigit(), stderr


async def test_native_code_namespace_packages_and_tracebacks(run):
    stdout, stderr = await run("computes.py")
    assert stdout == "{'total': 42.0} None\n", stderr
    assert 'raise LinAlgError("Singular matrix")' in stderr


async def test_an_mcp_server_over_stdio_and_a_console_script(run):
    stdout, stderr = await run("client.py")
    assert stdout == "42\n2\n", stderr


async def test_every_data_file_and_source_can_be_read_beside_its_module(run):
    stdout, stderr = await run("reads.py")
    assert stdout == "all there\n", stderr


async def test_the_example_runs_unchanged(tmp_path):
    example = REPOSITORY / "manifests" / "claims-triage"
    folder = shutil.copytree(example, tmp_path / "a", ignore=shutil.ignore_patterns("out"))
    manifest, rule = folder / "enclave.toml", "[[network]]\n"
    async with ModelApi("sk-test") as api:
        (folder / "stand-in.pem").write_text(api.ca_pem)
        manifest.write_text(manifest.read_text().replace(rule, f'{rule}ca = "stand-in.pem"\n'))
        built = await enclave.build(manifest, tmp_path / "b", dev=True, gramine=True)
        reroute = [f"api.openai.com:443:127.0.0.1:{api.port}"]
        async with enclave.Runner(dev=True, backend="gramine-direct", connect_to=reroute) as runner:
            given = {"mounts": {"/out": tmp_path / "out"}, "secrets": {"model-key": "sk-test"}}
            result = await runner.run(built.path, **given)
    assert result.stdout == b"Triaged 3 claims into /out/report.md\n", result
    assert result.report.measurement == built.enclave.mrenclave
    assert "library OS without hardware protection" in result.report.protection
    assert "## C-1003" in (tmp_path / "out" / "report.md").read_text()
