"""The agent that is measured, and how a right result is told from a wrong one."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import tomli_w

from attest.base.net.connect_to import ConnectTo
from attest.errors import BadInput
from enclave.bench import workloads
from enclave.bench.processes import output_tail, worker
from enclave.bench.rounds import Failed
from enclave.dev.client import secret_value
from enclave.manifest import Manifest, load_manifest

# With no argument this is the trivial agent. It shows that it has the secret, but not the value.
_AGENT = """\
import os, sys
os.write(1, b"ready %d\\n" % sum(os.environb[b"MODEL_KEY"]))
if sys.argv[1:] == ["wait"]:
    sys.stdin.read()
elif sys.argv[1:]:
    import workloads
    workloads.main(*sys.argv[1:])
"""


class Subject(msgspec.Struct, frozen=True, kw_only=True):
    """An agent with all that its runs need."""

    manifest: Manifest
    secrets: Mapping[str, bytes]
    mounts: Mapping[str, Path] = {}
    connect_to: Sequence[str] = ()
    args: Sequence[str] = ()
    expect: bytes | None = None  # text that a right run prints
    varies: bool = False  # its output differs from run to run


class Checker:
    """Checks that a run prints what is expected and, unless it varies, matches the first run."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._first: dict[tuple[str, ...], tuple[bytes, Mapping[str, str]]] = {}

    def check(self, args: Sequence[str], stdout: bytes, written: Mapping[str, str]) -> None:
        expect = self._subject.expect
        if expect is not None and expect not in stdout:
            raise Failed(f"its output lacks {os.fsdecode(expect)!r}: {output_tail(stdout)}")
        if self._subject.varies:
            return
        first_stdout, first_written = self._first.setdefault(tuple(args), (stdout, written))
        hint = "" if expect else " (if it may vary, give --expect TEXT)"
        if stdout != first_stdout:
            raise Failed(f"its output differs from the first run's{hint}")
        if written != first_written:
            raise Failed(f"the files that it wrote differ from the first run's{hint}")


def users_agent(
    path: Path,
    *,
    secrets: Mapping[str, bytes],
    mounts: Mapping[str, Path],
    connect_to: Sequence[str],
    args: Sequence[str],
    expect: str | None,
) -> Subject:
    """Check the user's options. A secret that is not given comes from its variable."""
    manifest = load_manifest(path)
    _check_names("secret", secrets, [secret.name for secret in manifest.secrets])
    folders = {**manifest.host_folders, **{os.path.normpath(p): d for p, d in mounts.items()}}
    modes = {folder.path: folder.mode for folder in manifest.files if folder.mode != "measured"}
    _check_names("read or write folder", folders, modes)
    for target, mode in modes.items():
        source = folders.get(target)
        if not (source and (source.is_dir() or (mode == "write" and not source.exists()))):
            raise BadInput(f"{target} has no folder on this host.", f"Add --mount {target}=DIR.")
    if args and not manifest.agent.host_args:
        raise BadInput(
            "The manifest admits no arguments from the host.", "Set `host_args = true` in it."
        )
    for text in connect_to:
        ConnectTo.parse(text)
    return Subject(
        manifest=manifest,
        secrets={
            secret.name: secret_value(secret, secrets.get(secret.name))
            for secret in manifest.secrets
        },
        mounts={target: source.resolve() for target, source in folders.items()},
        connect_to=connect_to,
        args=args,
        expect=None if expect is None else os.fsencode(expect),
        varies=expect is not None,
    )


def _check_names(kind: str, given: Iterable[str], declared: Collection[str]) -> None:
    if unknown := sorted(set(given) - set(declared)):
        raise BadInput(
            f"The manifest declares no {kind} {', '.join(unknown)}.",
            f"It declares: {', '.join(declared) or 'none'}.",
        )


@contextmanager
def built_in(folder: Path) -> Iterator[Subject]:
    """Write the built-in agent to `folder`, and serve what it calls."""
    key = os.urandom(24).hex()
    with worker("enclave.bench.servers") as ask:
        servers = ask(key=key)
        ports = {"MODEL_PORT": servers["model"], "STREAM_PORT": servers["stream"]}
        manifest = {
            "agent": {
                "name": "bench",
                "entry": "agent.py",
                "host_args": True,
                "host_stdin": True,
                "env": {name: str(port) for name, port in ports.items()},
            },
            "network": [
                {"host": workloads.HOST, "port": port, "private": True} for port in ports.values()
            ],
            "secrets": [{"name": "model-key", "env": "MODEL_KEY"}],
        }
        folder.mkdir()
        (folder / "enclave.toml").write_text(tomli_w.dumps(manifest))
        (folder / "agent.py").write_text(_AGENT)
        (folder / "ca.pem").write_text(servers["roots"])
        shutil.copyfile(workloads.__file__, folder / "workloads.py")
        yield Subject(
            manifest=load_manifest(folder),
            secrets={"model-key": key.encode()},
            expect=b"ready %d\n" % sum(key.encode()),
        )
