"""The ordinary ways to run a program. Each gets the cheapest set-up that does the job.

That means no image to unpack, and the host's network or none. Whatever holds a secret, such as a
container's configuration, lies in `private`, which is in memory. Clean-up goes on `held`.
"""

import json
import os
import sysconfig
import venv
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from attest.errors import Unavailable
from enclave.bench.processes import Command, call, find
from enclave.bench.program import Job, Program
from enclave.config import Limits
from enclave.contract import layout

Launcher = Callable[[Job], Command]

_CPU_PERIOD = 100_000
_SCRATCH = ("/tmp", "/dev/shm")  # noqa: S108 (the container's own)


def _native(program: Program, private: Path, held: ExitStack) -> Launcher:
    """The interpreter that the bundle was made from, on the bundle's packages."""
    if program.needs_root:
        return _in_own_root(program)
    folder = program.root.with_name("venv")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    packages.rmdir()
    packages.symlink_to(next(program.root.glob("usr/**/*-packages/certifi")).parent)
    roots = f"{program.root}{layout.CA_BUNDLE}"
    env = {name: roots if text == layout.CA_BUNDLE else text for name, text in program.env.items()}
    env |= {"PATH": str(folder / "bin"), "HOME": str(private), "TMPDIR": str(private)}
    env["OPENSSL_CONF"] = os.devnull  # a bundle has none, and the host's may choose slower curves
    cwd = Path(f"{program.root}{layout.AGENT_FOLDER}")
    return lambda job: Command([folder / "bin/python3", *program.argv(job)[1:]], env, cwd)


def _in_own_root(program: Program) -> Launcher:
    """As near to native as an agent can be that expects its own paths: a mount namespace."""
    words = [find("bwrap", "bubblewrap"), "--ro-bind", str(program.root), "/", "--dev", "/dev"]
    words += ["--bind", "/proc", "/proc", "--tmpfs", _SCRATCH[0], "--chdir", layout.AGENT_FOLDER]

    def launch(job: Job) -> Command:
        binds = []
        for mount in (*program.mounts, *job.mounts):
            binds += ["--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target]
        return Command([*words, *binds, *program.argv(job)], program.env)

    return launch


def _oci_config(program: Program, job: Job, name: str) -> dict[str, Any]:
    mounts: list[dict[str, Any]] = [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        *({"destination": at, "type": "tmpfs", "source": "tmpfs"} for at in ("/dev", *_SCRATCH)),
    ]
    for mount in (*program.mounts, *job.mounts):
        options = ["rbind", "nosuid", "nodev", "rw" if mount.writable else "ro"]
        place = {"destination": mount.target, "source": str(mount.source)}
        mounts.append({**place, "type": "bind", "options": options})
    namespaces = ["pid", "ipc", "uts", "mount", *([] if job.network else ["network"])]
    linux: dict[str, Any] = {}
    if os.geteuid():
        namespaces.append("user")
        linux["uidMappings"] = [{"containerID": 0, "hostID": os.geteuid(), "size": 1}]
        linux["gidMappings"] = [{"containerID": 0, "hostID": os.getegid(), "size": 1}]
    else:
        linux = {"cgroupsPath": name, "resources": _resources(program.limits)}  # below our own
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(program.root), "readonly": True},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": program.argv(job),
            "env": [f"{key}={value}" for key, value in program.env.items()],
            "cwd": layout.AGENT_FOLDER,
            "capabilities": {"bounding": []},
            "noNewPrivileges": True,
        },
        "mounts": mounts,
        "linux": {**linux, "namespaces": [{"type": kind} for kind in namespaces]},
    }


def _resources(limits: Limits) -> dict[str, object]:
    cpu = limits.cpus and {"quota": round(limits.cpus * _CPU_PERIOD), "period": _CPU_PERIOD}
    memory, pids = (most and {"limit": most} for most in (limits.memory, limits.processes))
    chosen = {"memory": memory, "cpu": cpu, "pids": pids}
    return {kind: setting for kind, setting in chosen.items() if setting}


def _oci(runtime: str, program: Program, private: Path, held: ExitStack) -> Launcher:
    env, name = _tool_environment(), _name_for(private)
    start = [find(runtime, runtime), "--root", str(private / "state")]
    gvisor = ["--ignore-cgroups", *(["--rootless"] if os.geteuid() else [])]

    def words(job: Job) -> list[str]:
        network = f"--network={'host' if job.network else 'none'}"
        return [*start, network, *gvisor] if runtime == "runsc" else start

    def launch(job: Job) -> Command:
        (private / "config.json").write_text(json.dumps(_oci_config(program, job, name)))
        return Command([*words(job), "run", "--bundle", private, name], env)

    held.callback(_clean_up, [*words(Job()), "delete", "--force", name], env)
    return launch


def _engine_options(program: Program, job: Job) -> list[str]:
    """What podman and Docker spell alike. A secret's value passes in the environment."""
    words = ["--rm", "--pull=never", "--read-only", "--log-driver=none", f"--tmpfs={_SCRATCH[0]}"]
    words += [f"--network={'host' if job.network else 'none'}", f"--workdir={layout.AGENT_FOLDER}"]
    for key, value in program.env.items():
        words.append(f"--env={key}" if key in program.secret_env else f"--env={key}={value}")
    for mount in (*program.mounts, *job.mounts):
        words.append(f"--volume={mount.source}:{mount.target}:{'rw' if mount.writable else 'ro'}")
    limits = program.limits
    chosen = {"memory": limits.memory, "cpus": limits.cpus, "pids-limit": limits.processes}
    return [*words, *(f"--{flag}={value}" for flag, value in chosen.items() if value)]


def _podman(program: Program, private: Path, held: ExitStack) -> Launcher:
    """With a store of its own, so that the user's containers and settings play no part."""
    words = [find("podman", "podman"), "--runtime", find("runc", "runc"), "--storage-driver=vfs"]
    words += ["--cgroup-manager=cgroupfs", "--events-backend=none"]
    words.append(f"--runroot={private / 'run'}")  # podman refuses a path of over 50 characters
    for flag in ("root", "tmpdir", "network-config-dir"):
        words.append(f"--{flag}={private / flag}")
    settings, name = private / "containers.conf", _name_for(private)
    settings.write_text('[containers]\ndefault_ulimits = []\n[engine]\nlock_type = "file"\n')
    env = _tool_environment() | {"CONTAINERS_CONF": str(settings), "XDG_RUNTIME_DIR": str(private)}

    def launch(job: Job) -> Command:
        own = ["--no-hosts", "--http-proxy=false", "--security-opt=label=disable"]
        own += ["--cgroups=no-conmon", *([] if os.geteuid() else [f"--cgroup-parent={name}"])]
        run = ["run", *_engine_options(program, job), *own, "--rootfs", str(program.root)]
        return Command([*words, *run, *program.argv(job)], {**env, **program.secret_env})

    held.callback(_clean_up, [*words, "system", "migrate"], env)
    held.callback(_clean_up, [*words, "rm", "--all", "--force", "--time=0"], env)
    call(Command([*words, "ps"], env))  # rootless, this starts a process that `migrate` ends
    return launch


def _docker(program: Program, private: Path, held: ExitStack) -> Launcher:
    docker, name = find("docker", "docker.io"), _name_for(private)
    env = {key: value for key, value in os.environ.items() if key.startswith("DOCKER_")}
    env |= _tool_environment()
    archive = program.root.with_name("image.tar")

    def launch(job: Job) -> Command:
        hosts = f"--volume={program.root}/etc/hosts:/etc/hosts:ro"
        run = ["run", f"--name={name}", *_engine_options(program, job), hosts, name]
        return Command([docker, *run, *program.argv(job)], {**env, **program.secret_env})

    held.callback(_clean_up, [docker, "rmi", "--force", name], env)
    held.callback(_clean_up, [docker, "rm", "--force", name], env)
    call(Command(["tar", "--owner=0", "--group=0", "-cf", archive, "."], env, program.root))
    call(Command([docker, "import", archive, name], env))
    return launch


def _name_for(private: Path) -> str:
    """A control group of this name is removed with the benchmark's folder, even after a kill."""
    return f"{private.parent.name}-{private.name}"


def _tool_environment() -> dict[str, str]:
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    return {"PATH": path, "HOME": os.path.expanduser("~")}


def _clean_up(argv: list[str], env: dict[str, str]) -> None:
    with suppress(Unavailable, OSError):  # there was nothing to remove
        call(Command(argv, env))


PEERS: dict[str, Callable[[Program, Path, ExitStack], Launcher]] = {
    "native": _native,
    "runc": partial(_oci, "runc"),
    "podman": _podman,
    "docker": _docker,
    "gvisor": partial(_oci, "runsc"),
}
