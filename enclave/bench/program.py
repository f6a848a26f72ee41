"""The agent as an ordinary program: a bundle's tree, started directly, with no guest."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.base.net.connect_to import ConnectTo
from attest.errors import BadInput
from enclave.bench import reroute
from enclave.bench.subject import Subject
from enclave.bundle.archive import read_archive
from enclave.bundle.read import open_bundle
from enclave.bundle.stage import ENVIRONMENT
from enclave.config import Limits, NetworkRule
from enclave.contract import layout
from enclave.contract.entry import python_words
from enclave.jail.address_plan import NetworkPlan
from enclave.jail.spec import Mount

Route = tuple[str, int, str, int]


class Job(msgspec.Struct, frozen=True):
    """What differs from one run to the next."""

    args: Sequence[str] = ()
    network: bool = False
    mounts: Sequence[Mount] = ()
    words: Sequence[str] = ()  # for Python, in place of the agent
    audit: Path | None = None  # for its events, if it is only watched and sets no expected result


class Program(msgspec.Struct, frozen=True, kw_only=True):
    """The agent's files, command line and environment, as a container runtime needs them."""

    root: Path
    words: Sequence[str]  # for Python
    env: Mapping[str, str]
    secret_env: Mapping[str, str]  # the part of `env` that must stay out of any command line
    mounts: Sequence[Mount]
    limits: Limits
    needs_root: bool  # it expects paths or names that the host does not have

    def argv(self, job: Job) -> list[str]:
        return [layout.PYTHON, *(job.words or self.words), *job.args]


def plain_program(subject: Subject, bundle: Path, root: Path, private: Path) -> Program:
    """Unpack the bundle into a copy of its own, because container runtimes write to their root."""
    manifest = subject.manifest
    with open_bundle(bundle) as descriptor:
        entry = read_archive(descriptor, bundle, copy_to=root).config.agent.entry
    for path in ("/proc", "/dev", "/sys", "/tmp", layout.SECRETS_FOLDER, *subject.mounts):  # noqa: S108
        Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)

    variables, files = subject.plain_secrets()
    secret_env = {name: os.fsdecode(value) for name, value in variables.items()}
    for path, value in files.items():
        file = private / Path(path).relative_to(layout.SECRETS_FOLDER)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(value)
    mounts = [Mount(private, layout.SECRETS_FOLDER)] if files else []

    # A plain program calls a relayed host itself, so it needs the CA that only the relay has.
    authorities = "".join(f"\n{s.relay.ca}" for s in manifest.secrets if s.relay and s.relay.ca)
    for roots in (Path(f"{root}{layout.CA_BUNDLE}"), *root.glob("usr/**/certifi/cacert.pem")):
        roots.write_bytes(roots.read_bytes() + authorities.encode())

    words = python_words(entry)
    routes, hosts = routes_for(manifest.network, subject.connect_to)
    if routes:
        shutil.copyfile(reroute.__file__, root / "reroute.py")
        words = ["/reroute.py", json.dumps(routes), *words]
    # The host's own lines for rerouted names are dropped: they would lead to the real server.
    rerouted = {word.encode() for word in hosts.split()[1::2]}
    for name, ours in {"hosts": f"127.0.0.1 localhost\n{hosts}", "resolv.conf": ""}.items():
        theirs = []
        with suppress(OSError):
            theirs = Path("/etc", name).read_bytes().splitlines(True)
        kept = b"".join(line for line in theirs if rerouted.isdisjoint(line.split()))
        (root / "etc" / name).write_bytes(ours.encode() + kept)
    return Program(
        root=root,
        words=[*words, *manifest.agent.args],
        env={**ENVIRONMENT, **manifest.agent.env, **secret_env},
        secret_env=secret_env,
        mounts=mounts,
        limits=manifest.limits,
        needs_root=bool(manifest.files or mounts or routes),
    )


def routes_for(rules: Sequence[NetworkRule], connect_to: Sequence[str]) -> tuple[list[Route], str]:
    """The swaps for `reroute`, and the lines of a hosts file that lead to them."""
    swaps = [ConnectTo.parse(text) for text in connect_to]
    plan = NetworkPlan(rules)
    routes, rerouted, direct = [], {}, set()
    for rule in rules:
        wildcard = rule.host.startswith("*.")
        swap = next((each for each in swaps if each.matches(rule.host, rule.port)), None)
        below = (each.host and each.host.endswith(rule.host[1:]) for each in swaps)
        if wildcard and (swap or any(below)):
            raise _cannot_reroute(rule.host, "List its hosts by name in the manifest.")
        if swap is None:
            direct.add(rule.host)
            continue
        address = plan.stand_ins.get(rule.host, rule.host)
        if address != rule.host:
            if swap.to_host is None:
                raise _cannot_reroute(rule.host, "Name the host to connect to.")
            rerouted[rule.host] = address
        routes.append((address, rule.port, swap.to_host or address, swap.to_port or rule.port))
    if partly := (rerouted.keys() & direct) - {"localhost"}:
        raise _cannot_reroute(min(partly), "Reroute all of its ports, or none.")
    return routes, "".join(f"{address} {name}\n" for name, address in rerouted.items())


def _cannot_reroute(host: str, remedy: str) -> BadInput:
    return BadInput(f"A plain container cannot follow this --connect-to for {host}.", remedy)
