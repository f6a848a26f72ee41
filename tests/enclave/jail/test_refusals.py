import ctypes
import os
import resource
import shutil
import subprocess
import sys

import pytest

from attest.errors import BadInput, Unavailable
from enclave.jail import syscalls
from enclave.jail.bubblewrap import _CONTAINER_MARKS, Bubblewrap, explain_failure, find_bubblewrap
from enclave.jail.checks import checks
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec, Listen, Mount
from tests.enclave.jail.harness import SYSTEM, run, shell
from tests.support import REPOSITORY

APPARMOR = {"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}


def stand_in(folder, monkeypatch, version, action="exit 1"):
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap {version} && exit\n{action}\n'
    (folder / "bwrap").write_text(script)
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_the_doctor_starts_a_jail():
    assert [(check.name, check.ok) for check in checks()] == [
        (name, True) for name in ("jail", "limits", "landlock")
    ]


def test_missing_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (check,) = checks()
    assert (check.ok, check.remedy) == (False, "Install it: sudo apt-get install bubblewrap")


async def test_ancient_bubblewrap(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "0.4.1")
    with pytest.raises(Unavailable, match=r"bubblewrap 0\.4\.1 is too old"):
        await run(shell("true"))


async def test_bubblewrap_0_6_is_not_given_newer_options(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "0.6.1", 'echo "$@" | /bin/grep -ce --size -e -userns; exit 1')
    with pytest.raises(Unavailable, match=r"bubblewrap failed \(0\)"):
        await run(shell("true"))


async def test_a_child_that_bubblewrap_abandons_does_not_stall_the_start(tmp_path, monkeypatch):
    script = "[ $1 = --version ] && echo 0.9 && exit; /bin/sleep 600 & echo capset failed; exit 1"
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="capset failed"):
        await run(shell("true"))


async def test_missing_libseccomp_starts_nothing(folder, monkeypatch):
    def missing(name, load=ctypes.CDLL, **options):
        if name is None:  # the C library
            return load(name, **options)
        raise OSError(name)

    syscalls.compile_filter.cache_clear()
    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(Unavailable, match="apt-get install libseccomp2"):
        await run(shell("touch /out/ran", mounts=[Mount(folder, "/out", writable=True)]))
    assert not os.listdir(folder)


def test_where_namespaces_are_really_forbidden_the_doctor_says_so():
    if find_bubblewrap().version < (0, 8):
        pytest.skip("needs bubblewrap 0.8")
    outer = [shutil.which("bwrap"), "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    code = "from enclave.jail.checks import checks; print(checks())"
    said = subprocess.check_output([*outer, sys.executable, "-c", code], cwd=REPOSITORY, text=True)
    assert "ok=False, detail='Cannot confine the program: this user has no namespaces left" in said


@pytest.mark.parametrize(
    ("stderr", "files", "remedy"),
    [
        ("setting up uid map: Permission denied", APPARMOR, "profile bwrap /opt/bwrap flags"),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", APPARMOR, "apparmor_parser"),
        ("No permissions to create new namespace", {**APPARMOR, ".dockerenv": ""}, "seccomp=unc"),
        ("Can't mount proc on /newroot/proc: Operation not permitted", {}, "systempaths="),
        (
            "No permissions to create a new namespace",
            {"proc/sys/kernel/unprivileged_userns_clone": "0\n"},
            "sysctl kernel.unprivileged_userns_clone=1",
        ),
        (
            "Creating new namespace failed: nesting depth exceeded (ENOSPC)",
            {"proc/sys/user/max_user_namespaces": "0\n"},
            "sysctl user.max_user_namespaces=15000",
        ),
        ("Can't find source path /x", APPARMOR, "enclave doctor"),
    ],
)
def test_each_restriction_gets_its_remedy(tmp_path, monkeypatch, stderr, files, remedy):
    """The machines are staged: their settings are plain files."""
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    marks = [f"{tmp_path}{mark}" for mark in _CONTAINER_MARKS]
    monkeypatch.setattr("enclave.jail.bubblewrap._CONTAINER_MARKS", marks)
    monkeypatch.setattr("enclave.jail.bubblewrap._SYSCTL", tmp_path / "proc/sys")
    problem = explain_failure(Bubblewrap("/opt/bwrap", (0, 9)), stderr)
    assert stderr in problem.cause
    assert remedy in problem.remedy


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (JailSpec(["/missing"], mounts=SYSTEM), "Cannot start /missing in the jail: No such file"),
        (JailSpec([]), "needs a program"),
        (shell("true", cwd="/missing"), "Cannot work in /missing"),
        (shell("a\0b"), "NUL"),
        (shell("true", env={"A=B": ""}), "holds no '='"),
        (shell("true", env={"A": "x" * 200_000}), "Argument list too long"),
        (shell("true", listeners=[Listen("example.com", 1)]), "IP addresses"),
        (shell("true", listeners=[Listen("127.0.0.1", 0)]), "port 0"),
        (shell("true", listeners=[Listen("::1", n + 1) for n in range(901)]), "900 listeners"),
    ],
)
async def test_a_faulty_spec(spec, cause):
    with pytest.raises(BadInput, match=cause):
        await run(spec)


async def test_a_folder_as_a_stream(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    with pytest.raises(BadInput, match="stream is a folder"):
        await run(shell("true", stdin=descriptor))
    os.close(descriptor)


async def test_running_out_of_descriptors_at_each_step_leaks_none():
    spec = shell("true", listeners=[Listen("127.0.0.2", port) for port in range(1, 20)])
    await run(spec)
    usual, before = resource.getrlimit(resource.RLIMIT_NOFILE), set(os.listdir("/proc/self/fd"))
    remedies = set()
    for allowed in range(len(before), usual[0]):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, usual[1]))
        try:
            async with start_jail(spec) as jail:
                await jail.wait()
            break
        except Unavailable as error:
            remedies.add(error.remedy)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            assert set(os.listdir("/proc/self/fd")) <= before
    assert remedies == {"Raise `ulimit -n`."}
