"""`enclave inspect`: show what a bundle may do."""

import argparse
import shlex
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.bundle.archive import Bundle
from enclave.bundle.read import hash_bundle, identified, require_unaltered
from enclave.cli.output import say, show, show_json
from enclave.config import BundleConfig, Limits
from enclave.exposure import UNAVOIDABLE, exposures
from enclave.gramine.translate import enclave_size, enclave_threads

_FOLDER_MODES = {
    "measured": "in the bundle, read-only",
    "read": "the host's folder, read-only",
    "write": "the host's folder, writable",
}
_SEALED_MODES = {
    "read": "sealed input, in memory",
    "write": "sealed output, in memory until the end",
}
_CONSOLES = {
    "plain": "plain, with released secrets masked",
    "sealed": "in the sealed output",
    "raw": "plain, with nothing masked",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--sbom", action="store_true", help="print its CycloneDX bill of materials")


def run(arguments: argparse.Namespace) -> int:
    bundle = hash_bundle(arguments.bundle)
    require_unaltered(bundle.altered)
    if arguments.sbom:
        show_json(_sbom(bundle))
        return 0
    bundle = identified_if_possible(bundle)
    if arguments.json:
        show_json(_as_json(bundle))
        return 0
    for label, lines in describe(bundle).items():
        for number, line in enumerate(lines or ["none"]):
            show(f"{'' if number else label:<13}" + line.replace("\n", "\\n"))
    return 0


def _sbom(bundle: Bundle) -> dict[str, object]:
    try:
        return msgspec.json.decode(bundle.sbom or b"", type=dict[str, object])
    except (ValueError, RecursionError):
        raise BadInput("The bundle has no readable bill of materials.", "Build it again.") from None


def identified_if_possible(bundle: Bundle) -> Bundle:
    """A reviewer without the bundle's Gramine can still read all but its measurement."""
    try:
        return identified(bundle)
    except Unavailable as problem:
        say(f"enclave: warning: MRENCLAVE cannot be derived here. {problem}")
        return bundle


def known_measurement(bundle: Bundle) -> str | None:
    return None if bundle.config.gramine and not bundle.enclave else bundle.measurement


def describe(bundle: Bundle) -> dict[str, list[str]]:
    """All that the bundle may do, in plain words, under headings."""
    config = bundle.config
    broker = "SIMULATED: hides nothing from the host" if config.broker.simulated else "hardware"
    return {
        "Agent": [config.agent.name],
        "Measurement": [known_measurement(bundle) or "unknown on this machine"],
        **_gramine(bundle),
        **describe_manifest(config),
        "Broker": [f"{config.broker.fingerprint} ({broker})"],
        "Python": [bundle.contents.python],
        "Packages": [f"{name} {version}" for name, version in bundle.contents.packages.items()],
    }


def describe_manifest(config: BundleConfig) -> dict[str, list[str]]:
    agent = config.agent
    entry = [agent.entry] if agent.entry.endswith(".py") else ["-m", agent.entry]
    return {
        "Runs": [shlex.join(["python", *entry, *agent.args])],
        "Environment": [f"{name}={shlex.quote(value)}" for name, value in agent.env.items()],
        "Network": [
            _with_reason(
                f"{rule.host} port {rule.port}{', private addresses too' * rule.private}", rule.why
            )
            for rule in config.network
        ],
        "Files": [
            _with_reason(
                f"{each.path}: {(_SEALED_MODES if each.sealed else _FOLDER_MODES)[each.mode]}",
                each.why,
            )
            for each in config.files
        ],
        "Console": [_CONSOLES[agent.console]],
        "Secrets": [
            f"{secret.name} in {' and '.join(filter(None, (secret.env, secret.file)))}"
            + (f", as a token: relayed to {secret.relay.summary}" if secret.relay else "")
            for secret in config.secrets
        ],
        "Host input": _host_input(config),
        "Exposed": [f"{each.name}: {each.risk}" for each in exposures(config)],
        "Any host can": list(UNAVOIDABLE),
        "Limits": _limits(config.limits),
        "Clean room": _clean_room(config),
        "Attestation": ["SGX and TPM" if config.tpm else "SGX, no TPM"],
    }


def _gramine(bundle: Bundle) -> dict[str, list[str]]:
    gramine, limits = bundle.config.gramine, bundle.config.limits
    if gramine is None:
        return {}
    sgx = gramine.sgx
    room = f"{enclave_size(sgx, limits) >> 20} MiB and {enclave_threads(sgx, limits)} threads"
    return {
        "Enclave": [
            "the measurement is its MRENCLAVE; debugging is off",
            f"{room}{', growing on demand (EDMM)' * sgx.edmm}",
            f"MRSIGNER {bundle.enclave.mrsigner if bundle.enclave else 'unknown'}",
            f"product {sgx.product}, security version {sgx.svn}",
        ],
        "Gramine": [f"{gramine.version}, build {gramine.build}"],
    }


def _clean_room(config: BundleConfig) -> list[str]:
    if not (room := config.exec):
        return []
    return [
        f"measurement {room.measurement}",
        f"{room.calls} calls, each with {room.time:.10g} s, {room.memory / 2**20:.10g} MiB, "
        f"{room.processes} processes and {room.output} bytes of output",
    ]


def _with_reason(text: str, why: str) -> str:
    return f"{text} ({why})" if why else text


def _host_input(config: BundleConfig) -> list[str]:
    admitted = {"arguments": config.agent.host_args, "standard input": config.agent.host_stdin}
    plain = [each for each in config.files if each.mode != "measured" and not each.sealed]
    folders = [f"what is in {each.path}" for each in plain]
    return [name for name, is_admitted in admitted.items() if is_admitted] + folders


def _limits(limits: Limits) -> list[str]:
    lines = [
        limits.memory and f"memory {limits.memory / 2**20:.10g} MiB",
        limits.cpus and f"cpus {limits.cpus:g}",
        limits.processes and f"processes {limits.processes}",
        limits.time and f"time {limits.time:.10g} s",
        limits.disk and f"disk {limits.disk / 2**20:.10g} MiB",
        limits.files and f"files {limits.files}",
        limits.open_files and f"open files {limits.open_files}",
        limits.output and f"output {limits.output:,} bytes",
        limits.connections and f"connections {limits.connections}",
        limits.egress and f"egress {limits.egress:,} bytes",
    ]
    return [line for line in lines if isinstance(line, str)]


def _as_json(bundle: Bundle) -> dict[str, object]:
    broker = bundle.config.broker
    return {
        "ok": True,
        "measurement": known_measurement(bundle),
        **(msgspec.to_builtins(bundle.enclave) or {}),
        "exposures": msgspec.to_builtins(exposures(bundle.config)),
        "unavoidable": UNAVOIDABLE,
        **msgspec.to_builtins(bundle.config),
        "broker": {"fingerprint": broker.fingerprint, "simulated": broker.simulated},
        "python": bundle.contents.python,
        "packages": bundle.contents.packages,
    }
