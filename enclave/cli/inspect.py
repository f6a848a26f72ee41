"""`enclave inspect`: show what a bundle may do."""

import argparse
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.backends import backend_of
from enclave.backends.measuring import measure
from enclave.backends.seam import Measurement
from enclave.bundle.archive import Bundle
from enclave.bundle.read import hash_bundle, require_unaltered
from enclave.cli.output import say, show, show_json
from enclave.manifest.description import describe_manifest
from enclave.manifest.exposure import IN_A_VM, UNAVOIDABLE, exposures


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave inspect`."""
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--sbom", action="store_true", help="print its CycloneDX bill of materials")


def run(arguments: argparse.Namespace) -> int:
    """Print the bundle's measurement and settings, or its bill of materials."""
    bundle = hash_bundle(arguments.bundle)
    require_unaltered(bundle.altered)
    if arguments.sbom:
        try:
            sbom = msgspec.json.decode(bundle.sbom or b"", type=dict[str, object])
        except (ValueError, RecursionError):
            cause = "The bundle has no readable bill of materials."
            raise BadInput(cause, "Build it again.") from None
        show_json(sbom)
    elif arguments.json:
        show_json(_as_json(bundle, measure_if_possible(bundle)))
    else:
        for label, lines in _describe(bundle, measure_if_possible(bundle)).items():
            for number, line in enumerate(lines or ["none"]):
                show(f"{'' if number else label:<13}" + line.replace("\n", "\\n"))
    return 0


def measure_if_possible(bundle: Bundle) -> Measurement | None:
    """Warn and return None if this machine lacks the backend: a reviewer can read all the rest."""
    try:
        return measure(bundle)
    except Unavailable as problem:
        name = backend_of(bundle).measurement_name
        say(f"enclave: warning: {name} cannot be derived here. {problem}")
        return None


def _describe(bundle: Bundle, measured: Measurement | None) -> dict[str, list[str]]:
    """All that the bundle may do, in plain words, under headings."""
    config = bundle.config
    broker = "SIMULATED: hides nothing from the host" if config.broker.simulated else "hardware"
    return {
        "Agent": [config.agent.name],
        "Measurement": [measured.value if measured else "unknown on this machine"],
        **backend_of(bundle).describe(config, measured),
        **describe_manifest(config),
        **({} if config.gramine else {"In a VM": list(IN_A_VM)}),
        "Broker": [f"{config.broker.fingerprint} ({broker})"],
        "Python": [bundle.contents.python],
        "Packages": [f"{name} {version}" for name, version in bundle.contents.packages.items()],
    }


def _as_json(bundle: Bundle, measured: Measurement | None) -> dict[str, object]:
    broker = bundle.config.broker
    return {
        "ok": True,
        "measurement": measured and measured.value,
        **(msgspec.to_builtins(measured and measured.enclave) or {}),
        "exposures": msgspec.to_builtins(exposures(bundle.config)),
        "unavoidable": UNAVOIDABLE,
        **({} if bundle.config.gramine else {"in_a_vm": IN_A_VM}),
        **msgspec.to_builtins(bundle.config),
        "broker": {"fingerprint": broker.fingerprint, "simulated": broker.simulated},
        "python": bundle.contents.python,
        "packages": bundle.contents.packages,
    }
