"""Inside the enclave, this Python gives the answers that it gives outside."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

import enclave
from tests.agents import write_agent
from tests.pythons import facts


@pytest.fixture(scope="module")
def outside():
    command = [sys._base_executable, facts.__file__]
    return json.loads(subprocess.check_output(command, env={"LANG": "C.UTF-8"}))


@pytest.fixture(scope="module")
def inside(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("facts")
    manifest = write_agent(folder / "agent", Path(facts.__file__).read_text())

    async def build_and_run():
        built = await enclave.build(manifest, folder / "bundle", dev=True, gramine=backend != "sim")
        async with enclave.Runner(dev=True, backend=backend) as runner:
            return await runner.run(built.path)

    result = asyncio.run(build_and_run())
    assert (result.exit_code, result.stderr.decode()) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize("part", [part.__name__ for part in facts.PARTS])
def test_the_answers_are_the_same(part, inside, outside):
    assert not isinstance(outside[part], dict), "it fails outside too"
    assert inside[part] == outside[part]
