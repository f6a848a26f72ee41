"""`enclave inspect`: show what a bundle may do."""

import argparse
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.backends.gramine.sizing import size_enclaves
from enclave.bundle.archive import Bundle
from enclave.bundle.read import hash_bundle, identified, require_unaltered
from enclave.cli.output import say, show, show_json
from enclave.manifest.description import describe_manifest
from enclave.manifest.exposure import UNAVOIDABLE, exposures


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


def _gramine(bundle: Bundle) -> dict[str, list[str]]:
    gramine = bundle.config.gramine
    if gramine is None:
        return {}
    sgx = gramine.sgx
    sizing = size_enclaves(bundle.config, sgx)
    room = f"{sizing.size >> 20} MiB and {sizing.threads} threads"
    return {
        "Enclave": [
            "the measurement is its MRENCLAVE; debugging is off",
            f"{room}{', growing on demand (EDMM)' * sgx.edmm}",
            f"one for each process, and at most {sizing.most} at once",
            f"MRSIGNER {bundle.enclave.mrsigner if bundle.enclave else 'unknown'}",
            f"product {sgx.product}, security version {sgx.svn}",
        ],
        "Gramine": [f"{gramine.version}, build {gramine.build}"],
    }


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
