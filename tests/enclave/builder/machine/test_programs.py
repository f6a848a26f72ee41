"""What the build takes for a program that no package manager knows, and what it refuses."""

import json
import os
import shutil
import subprocess
import tarfile
import tomllib

import pytest

import enclave
from attest.errors import BadInput, Problem
from enclave.backends.measuring import read_bundle
from enclave.builder.machine.data import Installation, named_in
from enclave.builder.machine.search import Program, find_programs
from tests.agents import probe, write_agent
from tests.enclave.builder.support import certificate_and_key, write_files
from tests.enclave.builder.test_sbom import components_of

# It finds its library, its data and its helper from where it lies, as relocatable programs do.
GREETER = r"""
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>
const char *word(void);
int main(void) {
    char own[4096] = "", name[64] = "";
    readlink("/proc/self/exe", own, sizeof own - 1);
    chdir(dirname(own));
    fgets(name, sizeof name, fopen("../share/greeter/name", "r"));
    return execl("../libexec/greeter/say", "say", word(), name, NULL);
}
"""


def compile_c(source, output, *options):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["cc", "-w", "-xc", "-", "-o", output, *options], input=source.encode(), check=True
    )


def executable(path, text):
    write_files(path.parent, {path.name: text})
    path.chmod(0o755)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("original")
    # Named like one of Python's libraries, which must not take its place.
    library = prefix / "lib/libz.so.1"
    compile_c('const char *word(void) { return "hello"; }', library, "-shared", "-fPIC")
    linking = [f"-L{prefix}/lib", "-l:libz.so.1", "-Wl,-rpath,$ORIGIN/../lib"]
    compile_c(GREETER, prefix / "bin/greeter", *linking)
    executable(prefix / "libexec/greeter/say", '#!/bin/sh\necho "$@"\n')
    executable(prefix / "bin/shout", "#!/usr/bin/env bash\nsaid=$(greeter); echo ${said^^}\n")
    executable(prefix / "bin/count", f"#!{shutil.which('awk')} -f\nBEGIN {{ print ARGC }}\n")
    write_files(prefix, {"share/greeter/name": "world", "share/other/notes": "unrelated"})
    return prefix


@pytest.fixture
def prefix(original, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/prefix/bin:{os.environ['PATH']}")
    return shutil.copytree(original, tmp_path / "prefix")


def build(folder, *programs, locked=False, gramine=False, **sections):
    manifest = write_agent(folder / "agent", agent={"programs": list(programs)}, **sections)
    return enclave.build(manifest, folder / "a.bundle", dev=True, locked=locked, gramine=gramine)


@pytest.mark.slow
async def test_a_program_comes_with_its_library_helper_data_and_interpreter(
    prefix, tmp_path, backend
):
    built = await build(tmp_path, "greeter", "shout", "count", "python3", gramine=backend != "sim")
    code = "import os; os.system('greeter; /bin/shout; count a b; /bin/bash -c \"echo \\$0\"')"
    async with enclave.Runner(dev=True, backend=backend) as runner:
        result = await runner.run(built.path, args=probe(code))
    assert result.stdout == b"hello world\nHELLO WORLD\n3\n/bin/bash\n", result.stderr
    assert result.report.denials == ()

    locked = tomllib.loads((tmp_path / "agent/enclave.lock").read_text())["programs"]
    assert list(locked) == ["awk", "bash", "count", "greeter", "shout"]
    components = components_of(read_bundle(built.path))
    for name, digest in locked.items():
        assert digest in json.dumps(components[name]["properties"])


@pytest.mark.slow
async def test_the_lock_and_the_measurement_follow_the_files_and_not_their_folder(
    prefix, tmp_path, monkeypatch
):
    first = await build(tmp_path, "greeter")
    moved = prefix.rename(tmp_path / "elsewhere")
    monkeypatch.setenv("PATH", f"{moved}/bin:{os.environ['PATH']}")
    assert (await build(tmp_path, "greeter", locked=True)).measurement == first.measurement

    (moved / "share/greeter/name").write_text("there")
    with pytest.raises(BadInput, match="differs in greeter"):
        await build(tmp_path, "greeter", locked=True)
    second = await build(tmp_path, "greeter")
    assert second.measurement != first.measurement
    assert "written for another greeter" in "".join(second.warnings)
    with pytest.raises(BadInput, match="differs in greeter"):
        await build(tmp_path, locked=True)


@pytest.mark.slow
async def test_nothing_private_comes_along(prefix, tmp_path):
    data = prefix / "share/greeter"
    write_files(tmp_path, {"diary": "hunter2", "prefix/config": "hunter2"})
    write_files(data, {".npmrc": "hunter2", "key.pem": certificate_and_key()[1]})
    links = {"a": tmp_path / "diary", "b": "../../config", "c": "/etc/passwd", "loop": "."}
    for name, target in (links | {"broken": "nothing", "alias": "name"}).items():
        (data / name).symlink_to(target)
    os.mkfifo(data / "pipe")
    built = await build(tmp_path, "greeter")
    with tarfile.open(built.path) as tar:
        taken = [name.partition("/greeter/share/")[2] for name in tar.getnames()]
    assert sorted(filter(None, taken)) == ["greeter/alias", "greeter/name"]
    assert b"hunter2" not in built.path.read_bytes()
    assert "key.pem was left out of the bundle: it holds a private key" in "".join(built.warnings)


@pytest.mark.slow
async def test_a_program_that_could_not_start_is_refused(prefix, tmp_path):
    (prefix / "lib/libz.so.1").rename(prefix / "lib/libgone.so")
    compile_c(GREETER, prefix / "bin/greeter", f"-L{prefix}/lib", "-lgone")
    with pytest.raises(BadInput, match=r"needs libgone\.so, which this machine lacks"):
        await build(tmp_path, "greeter")
    compile_c("int main() {}", prefix / "bin/greeter", "-Wl,--dynamic-linker=/lib/ld-musl.so")
    with pytest.raises(BadInput, match="glibc's loader"):
        await build(tmp_path, "greeter")


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("bin/other", "#!/bin/sh\n", "needs the program tool, which is not on PATH"),
        ("bin/tool", "#!/usr/bin/env no-such\n", "tool needs the program no-such"),
        ("bin/tool", "#!/no/such/lua\n", "/no/such/lua, which this machine lacks"),
        ("bin/tool", "echo\n", "nor a script whose first line names one"),
        ("bin/tool", "#!/bin/sh\r\n", "Unix line endings"),
        ("bin/tool", "\ufeff#!/bin/sh\n", "nor a script whose first line names one"),
        ("bin/tool", "#!HERE/venv/bin/python\n", "add its package to the requirements"),
        ("shims/tool", "#!/bin/sh\n", "only picks a version"),
        ("out/tool", "#!/bin/sh\n", "which the agent can write to"),
        ("relative/tool", "#!/bin/sh\n", "not on PATH"),
    ],
)
def test_the_search_says_why_it_cannot_take_a_program(tmp_path, monkeypatch, path, text, cause):
    executable(tmp_path / path, text.replace("HERE", str(tmp_path)).encode())
    write_files(tmp_path, {"venv/pyvenv.cfg": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{tmp_path}/shims:{tmp_path}/out:relative")
    with pytest.raises(Problem, match=cause):
        find_programs(["tool"], {"sh", "python3"}, [tmp_path / "out"])


def test_a_program_can_name_only_the_systems_data():
    text = b"/usr/share/a/b\0/etc/shadow\0/usr/lib/a/../../../etc\0/usr/share/\0/x/usr/lib/c\0"
    assert list(map(str, named_in(text))) == ["/usr/share/a/b"]


def test_the_folder_that_conda_wrote_into_a_file_becomes_the_bundles(tmp_path):
    installation = Installation(
        Program("tool", write_files(tmp_path, {"conda-meta/a": ""}) / "bin/tool")
    )
    old, new = bytes(tmp_path), b"/usr/lib/programs/tool"
    binary = (b"a\0%b/share:%b/lib" % (old, old)).ljust(600, b"\0") + b"next\0"
    moved = (b"a\0%b/share:%b/lib" % (new, new)).ljust(600, b"\0") + b"next\0"
    assert installation.relocated(binary) == moved
    assert installation.relocated(b"#!%b/bin/perl\n" % old) == b"#!%b/bin/perl\n" % new
