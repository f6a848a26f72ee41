"""`enclave learn` as a user types it."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import suppress

import pytest
from uv import find_uv_bin

from sim.model_api import ModelApi
from tests.enclave.builder.projects.support import package
from tests.enclave.learn.support import HEAD, KEY, write_project
from tests.support import ENCLAVE, enclave

CLI = """
    import pathlib, subprocess, sys
    import openai

    def main():
        subprocess.run(["git", "init", "-q", "/tmp/work"], check=True)
        version = subprocess.check_output(["git", "-C", "/tmp/work", "version"], text=True)
        question = [{"role": "user", "content": f"{sys.argv[1]} {version}"}]
        reply = openai.OpenAI().chat.completions.create(model="small", messages=question)
        pathlib.Path("out").mkdir(exist_ok=True)
        pathlib.Path("out/notes.md").write_text(reply.choices[0].message.content)
"""
PYPROJECT = """
    [project]
    name = "release-notes"
    version = "1.0"
    requires-python = "==VERSION.*"
    dependencies = ["openai"]
    scripts = { release-notes = "release_notes.cli:main" }

    [build-system]
    requires = ["hatchling"]
    build-backend = "hatchling.build"

    [tool.uv]
    environments = ["sys_platform == 'linux'"]
""".replace("VERSION", sysconfig.get_python_version())  # the tests' wheels are for this one


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True)


@pytest.mark.slow
async def test_a_fresh_clone_is_learned_and_then_runs_with_no_edit(tmp_path):
    files = {"src/release_notes/__init__.py": "", "src/release_notes/cli.py": CLI}
    origin = write_project(tmp_path / "origin", "", {**files, "pyproject.toml": PYPROJECT})
    (origin / "agent.py").unlink()
    subprocess.run([find_uv_bin(), "lock", "-q", "-p", sys.executable], cwd=origin, check=True)
    git(origin, "init", "-q"), git(origin, "add", "."), git(origin, "commit", "-qm", "Start")
    git(tmp_path, "clone", "-q", "origin", "clone")
    clone, env = tmp_path / "clone", {"OPENAI_API_KEY": KEY}

    async with ModelApi(KEY) as api:
        (tmp_path / "ca.pem").write_text(api.ca_pem)
        route = ["--connect-to", f"api.openai.com:443:127.0.0.1:{api.port}"]
        words = ["--yes", "--write", *route, "--ca", "api.openai.com=../ca.pem", "--", "Summarise"]
        learned = await asyncio.to_thread(enclave, "learn", ".", *words, env=env, cwd=clone)
        assert learned.returncode == 0, learned.stderr
        assert git(clone, "status", "--short") == "?? enclave.toml\n"
        text = (clone / "enclave.toml").read_text()
        assert KEY not in text + learned.stdout + learned.stderr
        assert "ANY PUBLIC HOST" in learned.stderr
        assert "the real value of OPENAI_API_KEY" in learned.stderr
        manifest = tomllib.loads(text)
        assert manifest["agent"]["programs"] == ["git"]
        [secret] = manifest["secrets"]
        assert secret["relay"]["allow"] == ["POST /v1/chat/completions"]

        ran = await asyncio.to_thread(enclave, "run", ".", "--dev", *route, env=env, cwd=clone)
        assert (ran.returncode, "blocked" in ran.stderr) == (0, False), ran.stderr
        assert "Summarise git version" in (clone / "out/notes.md").read_text()

        again = await asyncio.to_thread(enclave, "learn", ".", "--yes", *route, env=env, cwd=clone)
        assert (again.returncode, again.stdout, api.requests) == (0, "", 3), again.stderr


@pytest.mark.slow
def test_the_diff_applies_and_a_failed_run_is_said_to_be_so(tmp_path):
    code = "import os; os.mkdir('out'); print(input()); print(os.environ['A_KEY']); os.abort()"
    write_project(tmp_path, code, {"enclave.toml": f"# Ours.\n{HEAD}"})
    done = enclave(
        "learn", ".", "--yes", "--stdin", cwd=tmp_path, env={"A_KEY": KEY}, stdin="\x1b]52;x\n"
    )
    assert done.returncode == 3
    assert "agent | \\x1b]52;x\nagent | [secret A_KEY]\n" in done.stderr
    assert "THE RUN FAILED: it was killed by signal 6" in done.stderr
    assert (tmp_path / "enclave.toml").read_text() == f"# Ours.\n{HEAD}"
    subprocess.run(["git", "apply", "-p0"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    manifest = tomllib.loads((tmp_path / "enclave.toml").read_text())
    assert (manifest["agent"]["host_stdin"], manifest["files"][0]["from"]) == (True, "out")


@pytest.mark.slow
def test_an_interrupted_run_still_gives_its_proposal(tmp_path):
    write_project(tmp_path, "import os, time; os.mkdir('out'); print('up'); time.sleep(600)")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*ENCLAVE, "learn", tmp_path, "--yes"], **pipes) as process:
        assert "agent | up\n" in process.stderr
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, '+path = "/app/out"' in out) == (3, True)
    assert "THE RUN FAILED: it was interrupted" in err


@pytest.mark.slow
def test_with_no_terminal_it_only_lists_what_the_run_would_be_given(tmp_path):
    rules = "".join(f'[[network]]\nhost = "{"a" * 60}.{n}.example.com"\n' for n in range(30))
    rules += '[[network]]\nhost = "db.example.com"\nprivate = true\n'
    files = {"enclave.toml": f'{HEAD}programs = ["sed"]\n{rules}', "requirements.txt": "../own"}
    package(tmp_path / "own")
    clone = write_project(tmp_path / "clone", "print('up', 'A_KEY')", files)
    done = enclave("learn", clone, env={"A_KEY": KEY}, stdin="y\n")
    assert (done.returncode, done.stdout, "agent |" in done.stderr) == (2, "", False)
    for line in (
        "the real value of A_KEY",
        "LOOPBACK OR PRIVATE address of db.example.com",
        "programs: sed, from /",
        f"the package in {tmp_path}/own,",
        "add --yes",
    ):
        assert line in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 2), (None, 130)])
def test_at_a_terminal_it_asks_before_the_agent_starts(tmp_path, answer, code):
    write_project(tmp_path, "print('up')")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*ENCLAVE, "learn", tmp_path], stdin=theirs, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            said = b""
            while b"[y/N]" not in said:
                said += terminal.readline()
            assert (b"ANY PUBLIC HOST" in said, b"agent |" in said) == (True, False)
            terminal.write(answer) if answer else process.send_signal(signal.SIGINT)
            with suppress(OSError):  # the terminal's other end has closed
                while more := terminal.read(4096):
                    said += more
    assert (process.returncode, b"agent | up" in said) == (code, code == 0)


@pytest.mark.parametrize(
    ("words", "cause"), [(["nowhere"], "no folder at nowhere"), (["."], "Give --entry")]
)
def test_slips(tmp_path, words, cause):
    done = enclave("learn", *words, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True)
    assert not any(tmp_path.iterdir())
