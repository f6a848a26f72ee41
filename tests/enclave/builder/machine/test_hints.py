"""What a user is told when the bundle lacks a program, or the gateway a kind of record."""

import tomllib

import pytest
import pytest_asyncio

import enclave
from tests.agents import probe, write_agent
from tests.enclave.services.gateway.support import query

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

HOST = "cluster.db.example"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def run(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hints")
    manifest = write_agent(
        folder / "agent",
        agent={"programs": ["true"]},
        files_in_folder={"tool": "#!/usr/bin/env ruby\n"},
        network=[{"host": HOST, "port": 27017}],
    )
    (folder / "agent/tool").chmod(0o755)
    built = await enclave.build(manifest, folder / "a.bundle", dev=True, gramine=backend != "sim")
    async with enclave.Runner(dev=True, backend=backend) as runner:
        yield lambda code: runner.run(built.path, args=probe(code))


async def test_each_way_to_start_a_missing_program_names_the_key(run):
    result = await run("""
        import contextlib, os, shutil, subprocess
        subprocess.run("cd /tmp && A=1 jq '. | keys' 2>&1 | true; echo 'a; b'", shell=True)
        os.system("if true; then sort; fi")
        subprocess.run("./tool")
        with contextlib.suppress(FileNotFoundError):
            os.execvp("rg", ["rg"])
        with contextlib.suppress(FileNotFoundError):
            subprocess.run(["./data/not-a-program"])
        shutil.which("docker")
        subprocess.run(["/usr/bin/git", "status"])
    """)
    assert b"add its name to `programs`" in result.stderr
    [advice] = {denial.allow for denial in result.report.denials}
    wanted = ["true", "jq", "sort", "ruby", "rg", "git", "docker"]
    assert tomllib.loads(advice) == {"agent": {"programs": wanted}}


async def test_a_run_that_only_looked_for_a_program_gets_no_hint(run):
    result = await run("""
        import shutil, subprocess, uuid
        shutil.which("docker"), uuid.getnode(), subprocess.run("true")
        try:
            subprocess.run("true", cwd="nowhere")
        except FileNotFoundError as error:
            print(hasattr(error, "__notes__"))
    """)
    assert (result.stdout, result.report.denials) == (b"False\n", ())


async def test_a_look_up_that_no_rule_can_allow_says_why_and_suggests_none(run):
    questions = [(f"_mongodb._tcp.{HOST}", 33), (HOST, 16), (HOST, 28), (HOST, 65), ("a.test", 1)]
    result = await run(f"""
        import socket
        with socket.socket(type=socket.SOCK_DGRAM) as resolver:
            resolver.connect((open("/etc/resolv.conf").read().split()[1], 53))
            for packet in {[query(*each) for each in questions]}:
                resolver.send(packet)
                resolver.recv(512)
    """)
    service, text, address = result.report.denials
    assert "SRV record" in service.reason
    assert "mongodb:// in place of mongodb+srv://" in service.reason
    assert "TXT record" in text.reason
    assert (service.allow, text.allow) == ("", "")
    assert 'host = "a.test"' in address.allow
