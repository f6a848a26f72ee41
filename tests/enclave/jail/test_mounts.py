import os
import socket
from pathlib import Path

import pytest

from attest.errors import BadInput, Problem, Unavailable
from enclave.jail import landlock, mounts
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from tests.enclave.jail.harness import NOBODY, python, run, shell

CONNECT = """
    import socket
    sys.stdin.read()
    say(outcome(socket.socket(socket.AF_UNIX).connect, "/data/deep/service"))
    """


def serve(folder):
    (folder / "deep").mkdir()
    (folder / "deep").chmod(0o777)
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(folder / "deep/service"))
    server.listen()
    (folder / "deep/service").chmod(0o777)
    return server


@pytest.mark.parametrize("options", [(), ("no-landlock",)])
@pytest.mark.parametrize("writable", [False, True])
def test_a_hosts_unix_socket_is_reachable_only_by_name(runners, user, options, writable, folder):
    jailed = runners(user, *options)
    as_folder = [
        Mount(folder, "/data", trusted=True),
        Mount(folder / "deep", "/data/deep", writable),
    ]
    by_name = Mount(folder / "deep/service", "/data/deep/service", trusted=True)
    with serve(folder):
        plain = jailed(python(CONNECT, mounts=as_folder)).said
        trusted = jailed(python(CONNECT, mounts=[by_name])).said
        with pytest.raises(BadInput, match="is a unix socket"):
            jailed(python(CONNECT, mounts=[Mount(by_name.source, by_name.target)]))
    by_landlock = landlock.guards_sockets() and not options
    assert (plain, trusted) == ("EACCES" if by_landlock else "ECONNREFUSED", "ok")


@pytest.mark.skipif(not landlock.guards_sockets(), reason="needs Landlock 9")
async def test_a_unix_socket_that_appears_during_the_run_is_unreachable(folder):
    (wait, go), (heard, said) = os.pipe(), os.pipe()
    spec = python(CONNECT, mounts=[Mount(folder, "/data")], stdin=wait, stdout=said)
    with open(wait), open(heard) as answer, open(said, "w"):
        async with start_jail(spec) as jail:
            with serve(folder):
                os.close(go)
                await jail.wait()
        assert answer.readline() == '"EACCES"\n'


@pytest.mark.parametrize("source", ["out/link", "out/link/inner"])
async def test_a_link_left_by_one_run_does_not_redirect_the_next(folder, source):
    (folder / "private/inner").mkdir(parents=True)
    (folder / "out").mkdir()
    out = Mount(folder / "out", "/out", writable=True)
    assert (await run(shell("ln -s ../private /out/link", mounts=[out]))).exit.code == 0

    as_source = [Mount(folder / source, "/data")]
    as_target = [out, Mount(folder / "private", f"/{source}")]
    for given in (as_source, as_target):
        with pytest.raises(BadInput, match="out/link is a symbolic link"):
            await run(shell("true", mounts=given))
    with pytest.raises(BadInput, match="out/link is a symbolic link"):
        await run(shell("true", mounts=[out], files={f"/{source}": b""}))


async def test_a_source_swapped_after_its_check_stops_the_launch(folder, monkeypatch):
    for name in ("data", "private"):
        (folder / name).mkdir()
    pin = mounts.pin_mounts

    def pin_then_swap(*arguments):
        pinned = pin(*arguments)
        (folder / "data").rename(folder / "moved")
        (folder / "data").symlink_to("private")
        return pinned

    monkeypatch.setattr(mounts, "pin_mounts", pin_then_swap)
    with pytest.raises(Unavailable, match="was replaced while the jail started"):
        await run(shell("touch /data/ran", mounts=[Mount(folder / "data", "/data", True)]))
    assert not (folder / "private/ran").exists()


async def test_mounts_nest_in_any_order(folder):
    for name in ("outer/inner", "other"):
        (folder / name).mkdir(parents=True)
    nested = [Mount(folder / "other", "/a/inner", writable=True), Mount(folder / "outer", "/a")]
    assert (await run(shell("touch /a/inner/new", mounts=nested))).exit.code == 0
    assert (folder / "other/new").exists()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        *((bad, "Cannot mount at") for bad in ("data", "/", "/a/../proc", "/a/", "//a", "/a\0")),
        *((own, "keeps") for own in ("/proc", "/proc/sys", "/dev", "/tmp", "/run", "/.init")),
        ("/usr", "Two things"),
        ("/usr/not-there", "No such file"),
    ],
)
async def test_a_bad_target_is_refused(folder, target, cause):
    with pytest.raises(BadInput, match=cause):
        await run(shell("true", mounts=[Mount(folder, target)]))


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
@pytest.mark.parametrize(("mode", "source"), [(0o755, "."), (0o700, "inner")])
async def test_root_is_told_that_another_users_folder_is_closed(folder, mode, source):
    (folder / "inner").mkdir()
    os.chown(folder, NOBODY, NOBODY)
    folder.chmod(mode)
    with pytest.raises(Problem, match="Run as the user who owns the folder"):
        await run(shell("true", mounts=[Mount(folder / source, "/out", writable=True)]))


async def test_a_missing_source_is_named():
    with pytest.raises(BadInput, match="/not/there: No such file"):
        await run(shell("true", mounts=[Mount(Path("/not/there"), "/data")]))
