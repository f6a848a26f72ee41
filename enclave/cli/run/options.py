"""The options of `enclave run`, and the checks of the paths that they name."""

import argparse
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from attest.errors import BadInput
from enclave.backends import BACKENDS
from enclave.cli.options import (
    add_proxy_options,
    named_paths,
)

SERVICE_OPTIONS = ("order", "standby", "take_over", "fall_back", "health")
_OWN_FILES = ("report", "receipt", "audit")  # the options that name a file for the runner to write


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave run`."""
    parser.epilog = (
        "Words after `--` go to the agent, if its manifest sets host_args. The exit code is the "
        "agent's, or 124 time limit, 125 could not start, 126 refused, lease lost or incomplete, "
        "137 killed."
    )
    add = parser.add_argument
    repeat = partial(add, action="append", default=[])
    add("target", type=Path, metavar="MANIFEST|BUNDLE")
    add_runner_options(parser)
    add("--pool", action="store_true", help="use a warm enclave from `enclave pool`, if one fits")
    add("--job", metavar="ID", help="the owner's order for this run")
    add("--order", metavar="ID", help="the owner's standing order, which serves many runs")
    add("--standby", action="store_true", help="if the order has no free lease, wait for one")
    add("--take-over", action="store_true", help="or end one whose machine is lost")
    add(
        "--fall-back",
        type=Path,
        metavar="F",
        help="keep here the last build that served, and start it if this one cannot",
    )
    add("--health", metavar="ADDRESS:PORT", help="answer a service's probes here, in plain HTTP")
    add("--job-args", action="store_true", help="with --dev, put the words after -- in the job")
    repeat("--secret", metavar="NAME=FILE", help="with --dev, a secret's value")
    repeat("--input", metavar="PATH=DIR", help="with --dev, a sealed folder's input")
    repeat("--mount", metavar="PATH=DIR", help="the host's side of a folder")
    repeat(
        "--publish",
        metavar="ADDRESS:PORT:PORT",
        help="take callers at this address for a port of [[listen]]; or systemd:PORT",
    )
    add("--report", type=Path, metavar="F", help="write a JSON report of the run")
    add("--receipt", type=Path, metavar="F", help="write the run's signed receipt")
    add("--audit", type=Path, metavar="F", help="append the run's events, as OCSF JSON lines")
    add("-v", "--verbose", action="store_true", help="show each step, as on a terminal")


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that hold for all of a runner's runs, which `enclave pool` takes too."""
    add = parser.add_argument
    repeat = partial(add, action="append", default=[])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--dev", action="store_true", help="use a local, simulated broker")
    source.add_argument(
        "--broker", action="append", metavar="URL", help="the owner's broker; repeat for replicas"
    )
    repeat("--relay", metavar="URL", help="the owner's relay, if not at --broker")
    add("--backend", metavar="B", help=f"{', '.join(BACKENDS)} (default: what it was built for)")
    repeat(
        "--connect-to", metavar="HOST:PORT:HOST:PORT", help="reroute an allowed host, as in curl"
    )
    add(
        "--vm-at", metavar="HOST[:PORT]", help="with --backend vm, a rented VM that waits for a run"
    )
    add("--vm-image", metavar="DIR", help="boot this image, from `enclave export vm`")
    add("--vm-firmware", metavar="F", help="and this firmware")
    add("--vm-cpu", metavar="MODEL", help="on SEV-SNP, qemu's model of the processor")
    add("--vm-cpus", type=int, metavar="N", help="the VM's processors (default: 2)")
    add("--vm-memory", type=int, metavar="MIB", help="its memory (default: what the run needs)")
    add_proxy_options(parser)
    repeat(
        "--waive",
        choices=["memory", "cpus", "processes"],
        help="run even where this machine cannot enforce that limit",
    )


def check_paths(arguments: argparse.Namespace) -> None:
    """Refuse clashing or agent-writable paths, before any of the runner's files is opened."""
    own = {f"--{name}": path for name in _OWN_FILES if (path := getattr(arguments, name))}
    mounts: dict[str, Path] = {}
    with suppress(BadInput):  # the run raises this again, and then it goes into the report
        mounts = named_paths(arguments.mount, "--mount", "PATH=DIR")
        secrets = named_paths(arguments.secret, "--secret", "NAME=FILE")
        own |= {f"--secret {name} at": path for name, path in secrets.items()}
    _require_distinct({"what is to run": arguments.target, **own})
    if is_manifest(arguments.target) and (own or mounts):
        from enclave.run.paths import check_beside_manifest

        check_beside_manifest(arguments.target, mounts, own)
    elif own and mounts:
        from enclave.run.paths import check_beside_bundle

        check_beside_bundle(arguments.target, mounts, own)


def _require_distinct(paths: dict[str, Path]) -> None:
    """The report or the receipt would take the other file's place. Streams can be shared."""
    files = {name: os.path.realpath(path) for name, path in paths.items()}
    for option in ("--report", "--receipt"):
        file = files.pop(option, None)
        others = [name for name in files if files[name] == file]
        if file and others and (os.path.isfile(file) or not os.path.exists(paths[option])):
            other = others[0].removesuffix(" at")
            raise BadInput(f"{option} names the same file as {other}.", "Choose another name.")


def is_service(arguments: argparse.Namespace) -> bool:
    """Whether the run takes callers, or has any other option of a service."""
    chosen = (getattr(arguments, name) not in (None, False) for name in SERVICE_OPTIONS)
    return bool(arguments.publish) or any(chosen)


def is_manifest(target: Path) -> bool:
    """Whether it must be built first."""
    return target.is_dir() or target.suffix.lower() == ".toml"
